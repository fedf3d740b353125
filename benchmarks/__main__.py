"""`python -m benchmarks`: runs freetf and its peers in turn, each in a process of its own."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from freetf.cli.output import print_table

_GENERATION = [(f"generate {rows}", f"Llama generate {rows}") for rows in (1, 16)]
# Each case with the one that it is compared against.
SUITES: dict[str, list[tuple[str, str | None]]] = {
    "cpu": [
        ("freetf, one group", "x-transformers"),
        ("freetf, one group", "free-transformer"),
        ("freetf, four groups", "Llama"),
        ("train.py", "freetf, four groups"),
        ("latent", "latent, dense"),
        ("latent, 10x tokens", "latent"),
        ("loss, 10x tokens", "loss"),
        *_GENERATION,
        ("start to first step", None),
        ("freetf --help", None),
    ],
    "cuda": [
        ("freetf 1.5B", "baseline 1.5B"),
        ("freetf 1.5B", "Llama 1.5B"),
        ("freetf 1.5B", "Llama 1.5B, compiled"),
        ("train.py", "freetf 1.5B"),
        *_GENERATION,
    ],
}


def run_case(name: str, device: str) -> dict[str, Any] | None:
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, "-m", "benchmarks.cases", name]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | hidden, cwd=Path(__file__).parents[1]
    )
    if done.returncode:
        cure = "\nInstall the peers: pip install '.[benchmarks]'" * ("ModuleNotFoundError" in done.stderr)
        print(f"{name} failed:", *done.stderr.strip().splitlines()[-3:], cure, file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def speed(result: dict[str, Any]) -> float:
    return (result["tokens"] or 1) / statistics.median(result["seconds"])


def describe(name: str, result: dict[str, Any]) -> list[str]:
    values = sorted(result["tokens"] / s if result["tokens"] else s for s in result["seconds"])
    form, unit = (",.0f", "tokens/s") if result["tokens"] else (".2f", "s")
    return [
        name,
        f"{statistics.median(values):{form}} {unit}",
        f"{values[0]:{form}} to {values[-1]:{form}} ({len(values)})",
        f"{result['memory'] / 1e6:,.0f} MB" if result["memory"] else "",
        result["note"],
    ]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--device", choices=list(SUITES), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="WORD", help="run the pairs whose names hold one of these"
    )
    parser.add_argument("--rounds", type=int, default=1, help="times through all cases, to even out drift")
    options = parser.parse_args()
    pairs = [
        p for p in SUITES[options.device] if not options.only or any(word in str(p) for word in options.only)
    ]
    if not pairs or options.rounds < 1 or (options.device == "cuda" and not torch.cuda.is_available()):
        parser.error("nothing to run: check --only and --rounds, and that the device exists")
    names = list(dict.fromkeys(name for pair in pairs for name in pair if name))

    results: dict[str, dict[str, Any]] = {}
    for name in names * options.rounds:
        if result := run_case(name, options.device):
            print(*describe(name, result), sep="  ", file=sys.stderr, flush=True)
            result["seconds"] += results.get(name, {}).get("seconds", [])
            results[name] = result
    where = (
        torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    header = ["case", "median", "range (runs)", "peak memory", ""]
    print_table(f"{where}, torch {torch.__version__}", header, [describe(*item) for item in results.items()])
    ratios = []
    for name, other in pairs:
        if name in results and other in results:
            a, b = results[name], results[other]
            memory = f"{a['memory'] / b['memory']:.0%}" if a["memory"] and b["memory"] else ""
            ratios.append([name, other, f"{speed(a) / speed(b):.2f}x", memory])
    print_table("Ratios", ["case", "against", "speed", "memory"], ratios)
    return int(len(results) < len(names))


if __name__ == "__main__":
    sys.exit(main())
