"""`freetf reproduce experiment=NAME`. Heavy imports come after parsing, so that --help is quick."""

import logging
from pathlib import Path
from signal import Signals
from typing import Any

from freetf.cli.experiments import overrides_and_seeds
from freetf.cli.flags import Parser
from freetf.cli.output import print_table, quiet_lightning
from freetf.storage import check_output, replacing, write_json
from freetf.terminal import echo

log = logging.getLogger(__name__)


def run(arguments: list[str], experiment: str) -> int:
    parser = Parser(
        "reproduce",
        "Trains a model beside its controls, over several seeds, and draws the result. "
        "The same command resumes.",
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for every run; see `freetf train --help`")
    add("--out", default=f"runs/{Path(experiment).name}", metavar="FOLDER", help="default: %(default)s")
    add("--seeds", nargs="+", default=list("01234"), metavar="SEED", help="default: 0 1 2 3 4")
    options = parser.parse_intermixed_args(arguments)
    overrides, seeds = overrides_and_seeds(options)
    from freetf.experiments.planning import run_benchmark
    from freetf.experiments.planning_picture import draw_benchmark
    from freetf.experiments.report.plots import MARK
    from freetf.experiments.trials import Stopped
    from freetf.runs.allocator import keep_freed_memory

    quiet_lightning()
    keep_freed_memory()
    out = Path(options.out).expanduser()
    check_output(picture := out / "benchmark.png", MARK.encode())
    check_output(path := out / "benchmark.json", "task", "overrides", "seeds", "tuning", "models")
    try:
        results = run_benchmark(out, seeds, overrides)
    except Stopped as stop:
        log.info(f"Stopped on {Signals(stop.signal).name}. The same command resumes.")
        return 128 + stop.signal
    write_json(path, results)
    check_output(picture, MARK.encode())  # training took a while
    with replacing(picture) as partial:
        partial.write_bytes(draw_benchmark(results))
    _print(results)
    echo(f"Wrote {path} and {picture}")
    return 0


def _print(results: dict[str, Any]) -> None:
    rows = [
        [
            model["name"],
            str(model["steps"]),
            f"{model['lr']:g}",
            name,
            f"{found['mean']:.3f}" + ("" if found["stderr"] is None else f" ± {found['stderr']:.3f}"),
            "" if found["temperature"] is None else f"{found['temperature']:g}",
        ]
        for model in results["models"]
        for name, found in model["measures"].items()
    ]
    print_table(results["task"], ["model", "steps", "lr", "measure", "mean", "temperature"], rows)
    unit = "token" if results["task"] == "text" else "sequence"
    echo(f"nll and pf_nll are in nats a {unit}. The errors are standard errors over the seeds.")
    echo("A baseline's nll is exact: compare it with the model's pf_nll, which is on the same text.")
