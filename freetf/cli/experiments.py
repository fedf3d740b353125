"""`freetf report`, `compare`, `study` and `reproduce`. Heavy imports come after parsing."""

import argparse
import logging
import math
import re
import shlex
import shutil
import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from freetf.cli.flags import Parser, positive
from freetf.cli.output import print_table
from freetf.console import echo
from freetf.errors import UserError
from freetf.io import check_output, replacing, write_json
from freetf.runs.listing import find_runs, named_weights
from freetf.runs.ranking import with_error

if TYPE_CHECKING:
    from freetf.experiments.report.runs import Run

log = logging.getLogger(__name__)

PROBE_TOKENS = 2048
FIVE_SEEDS = [0, 1, 2, 3, 4]


def report(arguments: list[str]) -> int:
    parser = Parser("report", "Writes one self-contained HTML page about runs, and its plots as PNG files.")
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run folder, one of its checkpoints, or a folder of runs")
    add("--out", type=_folder, default="report", metavar="FOLDER", help="default: %(default)s")
    _add_probe_tokens(parser)
    options = parser.parse_intermixed_args(arguments)
    paths = find_runs(options.runs)
    from freetf.experiments.report import check_folder
    from freetf.experiments.run_reader import read_runs

    check_folder(options.out)
    _report(read_runs(paths, named_weights(options.runs)), options.out, options.probe_tokens)
    return 0


def compare(arguments: list[str]) -> int:
    parser = _experiment_parser(
        "compare",
        "For each seed, trains the Free Transformer in both free-bits scopes, its baseline, and a baseline "
        "with one more block, on identical batches; then writes their report. With modes, it trains "
        "the model and its baseline.",
        out="runs/compare",
        seeds="0 1 2",
    )
    parser.add_argument(
        "--variant",
        type=_variant,
        action="append",
        default=[],
        metavar="'NAME:KEY=VALUE ...'",
        help="a further model; repeat it for more",
    )
    _add_probe_tokens(parser)
    options = _parse(parser, arguments)
    from freetf.experiments.report import check_folder
    from freetf.experiments.report.runs import without_folders
    from freetf.experiments.study import run_comparison

    out, overrides = options.out or Path("runs/compare"), options.overrides
    check_folder(out / "report")
    check_output(path := out / "comparison.json", "overrides", "models", "warnings")
    runs = run_comparison(out, overrides, options.seeds or [0, 1, 2], options.jobs, options.variant)
    results = _report(runs, out / "report", options.probe_tokens)
    write_json(path, {"overrides": without_folders(overrides)} | results)
    echo(f"Wrote {path}")
    return 0


def study(arguments: list[str]) -> int:
    parser = _experiment_parser(
        "study",
        "Asks whether the latent beats the baseline. On each corpus it tunes the learning rates of both, and "
        "trains several KL budgets, the baseline, one with a further block and one given the same time; then "
        "those two controls, the model, and the model with no budget at four times the steps. With modes, "
        "there are no budgets and no further block.",
        out="runs/study",
        seeds="0 1 2 3 4",
    )
    add = parser.add_argument
    add(
        "--corpus", action="append", metavar="PATH", help="files, or stdlib (the default); repeat it for more"
    )
    add(
        "--budget",
        type=_budget,
        action="append",
        metavar="BITS",
        help="a KL budget to try besides model.free_bits; repeat it for more. Default: 0.125 and 2",
    )
    options = _parse(parser, arguments)
    from freetf.experiments.study import run_study

    out, seeds = options.out or Path("runs/study"), options.seeds or FIVE_SEEDS
    check_output(path := out / "study.json", "overrides", "seeds", "corpora", "best_free_bits")
    results = run_study(
        out, options.overrides, seeds, options.jobs, options.corpus or ["stdlib"], options.budget
    )
    write_json(path, results)
    _print_study(results)
    echo(f"Wrote {path}")
    return 0


def reproduce(arguments: list[str]) -> int:
    parser = _experiment_parser(
        "reproduce",
        "Trains on the paper's synthetic task at four budgets and with no latent, measures what shared "
        "latents fix, and draws the picture. With experiment=checks, rules, rules_filler, position, noise or "
        "text_plan, it trains that planning task's model and controls.",
        out="runs/synthetic, or runs/EXPERIMENT",
        seeds="one run each on the paper's task, and 0 1 2 3 4 on a planning task",
    )
    options = _parse(parser, arguments)
    from freetf.experiments.planning import draw_measures, run_planning_task
    from freetf.experiments.report.plots import MARK
    from freetf.experiments.reproduce import draw_picture, run_synthetic

    name = dict(word.partition("=")[::2] for word in options.overrides).get("experiment", "synthetic")
    out = options.out or Path("runs", Path(name).name)
    path = out / ("synthetic.json" if name == "synthetic" else "benchmark.json")
    check_output(picture := path.with_suffix(".png"), MARK.encode())
    if name == "synthetic":
        check_output(path, "entropy_per_sequence", "runs")
        results = run_synthetic(out, options.overrides, options.seeds, options.jobs)
        _print_synthetic(results)
        drawn = draw_picture([run for run in results["runs"] if run["seed"] == results["runs"][0]["seed"]])
    else:
        check_output(path, "task", "overrides", "seeds", "tuning", "models")
        results = run_planning_task(out, options.overrides, options.seeds or FIVE_SEEDS, options.jobs)
        _print_measures(results)
        drawn = draw_measures(results)
    write_json(path, results)
    check_output(picture, MARK.encode())  # training took a while
    with replacing(picture) as partial:
        partial.write_bytes(drawn)
    echo(f"Wrote {path} and {picture}")
    return 0


def _experiment_parser(command: str, description: str, out: str, seeds: str) -> Parser:
    """The flags of every experiment. `out` and `seeds` describe their defaults."""
    parser = Parser(command, f"{description} The same command resumes.")
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for every run; see `freetf train --help`")
    add("--out", type=_folder, metavar="FOLDER", help=f"default: {out}")
    add("--seeds", nargs="+", default=[], metavar="SEED", help=f"default: {seeds}")
    add("--jobs", type=positive, default=1, metavar="N", help="runs to train at once")
    return parser


def _parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    """--seeds takes every word up to the next flag, so the overrides among those are sorted out."""
    options = parser.parse_intermixed_args(arguments)
    words = [word for word in options.seeds if "=" not in word]
    seeds = [int(word) for word in words if re.fullmatch("[0-9]+", word)]
    if (options.seeds and not words) or len(set(seeds)) < len(words):
        raise UserError(f"--seeds takes different whole numbers, such as 0 1 2, not {' '.join(words)!r}.")
    options.overrides += [word for word in options.seeds if "=" in word]
    options.seeds = seeds
    return options


def _add_probe_tokens(parser: Parser) -> None:
    parser.add_argument(
        "--probe-tokens",
        type=lambda text: 0 if text == "0" else positive(text),
        default=PROBE_TOKENS,
        metavar="N",
        help="held-out tokens for reach and bits; 0 leaves those and diversity out (default: %(default)s)",
    )


def _folder(text: str) -> Path:
    return Path(text).expanduser()


def _variant(text: str) -> tuple[str, list[str]]:
    name, _, rest = text.partition(":")
    with suppress(ValueError):
        if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name) and (overrides := shlex.split(rest)):
            return name, overrides
    raise argparse.ArgumentTypeError(
        f"must be 'NAME:KEY=VALUE KEY=VALUE', with a name of letters, digits and _.-, not {text!r}"
    )


def _budget(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of bits, such as 0.25, not {text!r}")


def _report(runs: Sequence["Run"], out: Path, probe_tokens: int) -> dict[str, Any]:
    """Prints the tables and their caveats, and writes the page. Returns the tables' rows and the caveats."""
    from freetf.experiments.report import PAGE, write_report
    from freetf.experiments.report.comparison import caveats, group_rows, group_runs, tables
    from freetf.experiments.run_reader import examine

    groups = group_runs(runs)
    models, warnings = group_rows(groups), caveats(groups)
    for table in tables(models):
        lines, columns = [table.header, *table.rows], shutil.get_terminal_size().columns
        width = sum(max(map(len, column)) + 3 for column in zip(*lines, strict=True))
        cut = max(2, len(table.header) - 3) if sys.stdout.isatty() and width > columns else len(table.header)
        # In two parts, since a terminal that is too narrow would cut the numbers short.
        for title, part in ((table.title, slice(1, cut)), ("(continued)", slice(cut, None))):
            header, *rows = ([line[0], *line[part]] for line in lines)
            if header[1:]:
                print_table(title, header, rows)
        echo(textwrap.fill(" ".join(table.notes), min(100, columns)))
    for warning in warnings:
        log.warning(warning)
    findings = [examine(group.lead.path, probe_tokens, group.lead.weights) for group in groups]
    write_report(groups, findings, out)
    echo(f"Wrote {out / PAGE}")
    return {"models": models, "warnings": warnings}


def _print_study(results: dict[str, Any]) -> None:
    metrics = ("pf_nll", "nll", "latent_gain")
    for name, found in results["corpora"].items():
        rows = [
            [row["name"], str(row["steps"]), f"{row['lr']:g}"]
            + [with_error({"mean": row[key], "stderr": row["stderr"].get(key)}, ".3f") for key in metrics]
            for row in found["models"]
        ]
        print_table(f"{name}: means over seeds, in nats per token", ["model", "steps", "lr", *metrics], rows)
        steps = {(row["name"], row["long"]): str(row["steps"]) for row in found["models"]}
        rows = []
        for row in found["differences"]:
            won = f"{sum(value < 0 for value in row['values'])} of {len(row['values'])}"
            rows.append(
                [row["model"], steps[row["model"], row["long"]], row["minus"], with_error(row, "+.3f"), won]
            )
        title = f"{name}: paired differences in pf_nll ± their standard error; below 0, the model is better"
        print_table(title, ["model", "steps", "minus", "difference", "seeds won"], rows)
    if any(found["models"][0]["name"] == "modes" for found in results["corpora"].values()):
        return  # they have no budget
    best = (
        "no budget" if results["best_free_bits"] is None else f"model.free_bits={results['best_free_bits']:g}"
    )
    echo(f"At the shorter length, {best} is clearly the best on every corpus.")


def _print_synthetic(results: dict[str, Any]) -> None:
    def shares(row: dict[str, Any], *names: str) -> str:
        return " / ".join("-" if row[name] is None else f"{row[name]:.2f}" for name in names)

    header = ["budget", "seed", "nll", "ce", "kl_bits", "well-formed", "position", "noise"]
    rows = [
        [
            row["title"].removeprefix("κ = "),
            str(row["seed"]),
            f"{row['nll_per_sequence']:.2f}",
            "-" if row["free_bits"] is None else f"{row['ce_per_sequence']:.2f}",
            f"{row['kl_bits']:.3f}",
            shares(row, "well_formed"),
            shares(row, "same_position", "different_position"),
            shares(row, "same_noise", "different_noise"),
        ]
        for row in results["runs"]
    ]
    print_table("The synthetic task", header, rows)
    echo(
        f"nll and ce are in nats a sequence; the task's entropy is {results['entropy_per_sequence']:.2f}.\n"
        "ce is no likelihood, and nll a loose bound with a latent: `freetf runs` ranks the runs.\n"
        "position and noise: agreement between samples with the same / different latents."
    )


def _print_measures(results: dict[str, Any]) -> None:
    rows = []
    for model in results["models"]:
        cells = [model["name"], str(model["steps"]), f"{model['lr']:g}"]
        for name, found in model["measures"].items():
            temperature = "" if found["temperature"] is None else f"{found['temperature']:g}"
            rows.append([*cells, name, with_error(found, ".3f"), temperature])
    print_table(results["task"], ["model", "steps", "lr", "measure", "mean", "temperature"], rows)
    unit = "token" if results["task"] == "text" else "sequence"
    echo(f"nll and pf_nll are in nats a {unit}. The errors are standard errors over the seeds.")
    echo("A baseline's nll is exact: compare it with the model's pf_nll, which is on the same text.")
