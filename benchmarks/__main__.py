"""`python -m benchmarks`: runs freetf and its peers in turn, each in a process of its own."""

import argparse
import statistics
import sys
from typing import Any, NamedTuple

import torch

from benchmarks.processes import CaseProcess
from freetf.cli.output import print_table


class Race(NamedTuple):
    """A case, then those that it is compared against."""

    names: tuple[str, ...]
    turns: int


_GENERATION = [(f"generate {rows}", f"Llama generate {rows}") for rows in (1, 16)]
SUITES = {
    "cpu": [
        Race(("freetf, one group", "x-transformers", "free-transformer"), 5),
        Race(("freetf, four groups", "Llama"), 15),
        Race(("train.py", "bare loop"), 40),
        Race(("latent", "latent, dense"), 3),
        Race(("latent, 10x tokens", "latent"), 1),
        Race(("loss, 10x tokens", "loss"), 1),
        *(Race(names, 9) for names in _GENERATION),
        Race(("train.py, unpaused",), 1),
        Race(("start to first step",), 3),
        Race(("freetf --help",), 5),
    ],
    "cuda": [
        Race(("freetf 124M", "baseline 124M", "Llama 124M", "Llama 124M, compiled"), 4),
        Race(("freetf 1.5B", "baseline 1.5B", "Llama 1.5B", "Llama 1.5B, compiled", "train.py, unpaused"), 4),
        *(Race(names, 3) for names in _GENERATION),
    ],
}


def run_race(race: Race, device: str, rounds: int) -> dict[str, dict[str, Any]]:
    """The results of the cases that did not fail. A GPU has room for one at a time, and does not drift."""
    results = {}
    for names in [race.names] if device == "cpu" else [(name,) for name in race.names]:
        cases = [CaseProcess(name, device) for name in names]
        for case in cases * race.turns * rounds:
            case.turn()
        for case in cases:
            if result := case.finish():
                print(*describe(case.name, result), sep="  ", file=sys.stderr, flush=True)
                results[case.name] = result
    return results


def compare(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    """The median and the middle half of the turns' speed ratios, and the ratio of memory."""
    turns = zip(a["seconds"], b["seconds"], strict=False)
    ratios = [a["tokens"] / ours / (b["tokens"] / theirs) for ours, theirs in turns]
    low, median, high = torch.tensor(ratios).quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
    memory = f"{a['memory'] / b['memory']:.0%}" if a["memory"] and b["memory"] else ""
    return [f"{median:.2f}x", f"{low:.2f} to {high:.2f}", memory]


def describe(name: str, result: dict[str, Any]) -> list[str]:
    values = sorted(result["tokens"] / s if result["tokens"] else s for s in result["seconds"])
    form, unit = (",.0f", "tokens/s") if result["tokens"] else (".2f", "s")
    speed = result["flops"] / statistics.median(result["seconds"])
    mfu = f", MFU {speed / result['peak_flops']:.1%}" if result["peak_flops"] else ""
    return [
        name,
        f"{statistics.median(values):{form}} {unit}",
        f"{values[0]:{form}} to {values[-1]:{form}} ({len(values)})",
        f"{result['memory'] / 1e6:,.0f} MB" if result["memory"] else "",
        result["note"] + mfu,
    ]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--device", choices=list(SUITES), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="WORD", help="run the comparisons whose names hold one of these"
    )
    parser.add_argument("--rounds", type=int, default=1, help="multiplies each case's number of turns")
    options = parser.parse_args()
    races = [r for r in SUITES[options.device] if any(word in str(r.names) for word in options.only or [""])]
    if not races or options.rounds < 1 or (options.device == "cuda" and not torch.cuda.is_available()):
        parser.error("nothing to run: check --only and --rounds, and that the device exists")

    rows, ratios = [], []
    for race in races:
        results, (first, *others) = run_race(race, options.device, options.rounds), race.names
        rows += [describe(*item) for item in results.items()]
        for other in others:
            if first in results and other in results:
                ratios.append([first, other, *compare(results[first], results[other])])
    where = (
        torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print_table(
        f"{where}, torch {torch.__version__}", ["case", "median", "range (turns)", "peak memory", ""], rows
    )
    print_table("Ratios", ["case", "against", "speed", "middle half", "memory"], ratios)
    return int(len(rows) < sum(len(race.names) for race in races))


if __name__ == "__main__":
    sys.exit(main())
