"""`freetf study`."""

import argparse
import logging
import math
from pathlib import Path
from signal import Signals
from typing import Any

from freetf.cli.experiments import overrides_and_seeds
from freetf.cli.flags import Parser
from freetf.cli.output import print_table, quiet_lightning
from freetf.runs.ranking import with_error
from freetf.storage import check_output, write_json
from freetf.terminal import echo

log = logging.getLogger(__name__)

_COLUMNS = ("pf_nll", "nll", "latent_gain")


def run(arguments: list[str]) -> int:
    parser = Parser(
        "study",
        "Asks whether the latent beats the baseline. On each corpus it tunes the learning rates of both, and "
        "trains several KL budgets, the baseline, one with a further block and one given the same time; then "
        "those two controls, the model, and the model with no budget at four times the steps. "
        "The same command resumes.",
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for every run; see `freetf train --help`")
    add(
        "--corpus", action="append", metavar="PATH", help="files, or stdlib (the default); repeat it for more"
    )
    add("--out", default="runs/study", metavar="FOLDER", help="default: %(default)s")
    add("--seeds", nargs="+", default=list("01234"), metavar="SEED", help="default: 0 1 2 3 4")
    add(
        "--budget",
        type=_budget,
        action="append",
        metavar="BITS",
        help="a KL budget to try besides model.free_bits; repeat it for more. Default: 0.125 and 2",
    )
    options = parser.parse_intermixed_args(arguments)
    overrides, seeds = overrides_and_seeds(options)
    from freetf.experiments.study import run_study
    from freetf.experiments.trials import Stopped
    from freetf.runs.allocator import keep_freed_memory

    quiet_lightning()
    keep_freed_memory()
    out = Path(options.out).expanduser()
    check_output(path := out / "study.json", "overrides", "seeds", "corpora", "best_free_bits")
    try:
        results = run_study(out, options.corpus or ["stdlib"], seeds, options.budget or [0.125, 2], overrides)
    except Stopped as stop:
        log.info(f"Stopped on {Signals(stop.signal).name}. The same command resumes.")
        return 128 + stop.signal
    write_json(path, results)
    for name, found in results["corpora"].items():
        _print_corpus(name, found)
    if (best := results["best_free_bits"]) is None:
        echo("At the shorter length, no budget is clearly the best on every corpus.")
    else:
        echo(f"At the shorter length, model.free_bits={best:g} is clearly the best budget on every corpus.")
    echo(f"Wrote {path}")
    return 0


def _budget(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of bits, such as 0.25, not {text!r}")


def _print_corpus(name: str, found: dict[str, Any]) -> None:
    rows = [
        [
            row["name"],
            str(row["steps"]),
            f"{row['lr']:g}",
            *(with_error({"mean": row[k], "stderr": row["stderr"].get(k)}, ".3f") for k in _COLUMNS),
        ]
        for row in found["models"]
    ]
    print_table(f"{name}: means over seeds, in nats per token", ["model", "steps", "lr", *_COLUMNS], rows)
    steps = {(row["name"], row["long"]): row["steps"] for row in found["models"]}
    rows = [
        [
            row["model"],
            str(steps[row["model"], row["long"]]),
            row["minus"],
            with_error(row, "+.3f"),
            f"{sum(value < 0 for value in row['values'])} of {len(row['values'])}",
        ]
        for row in found["differences"]
    ]
    title = f"{name}: paired differences in pf_nll ± their standard error; below 0, the model is better"
    print_table(title, ["model", "steps", "minus", "difference", "seeds won"], rows)
