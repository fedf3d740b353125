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
from dataclasses import replace
from pathlib import Path
from signal import Signals
from typing import TYPE_CHECKING, Any

from freetf.cli.flags import Parser, positive
from freetf.cli.output import print_table, quiet_lightning
from freetf.console import echo
from freetf.errors import UserError
from freetf.io import check_output, replacing, write_json
from freetf.runs.listing import find_runs, named_weights
from freetf.runs.ranking import with_error

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from freetf.experiments.report.comparison import Group


PROBE_TOKENS = 2048


def report(arguments: list[str]) -> int:
    parser = Parser("report", "Writes one self-contained HTML page about runs, and its plots as PNG files.")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run folder, one of its checkpoints, or a folder of runs"
    )
    parser.add_argument("--out", default="report", metavar="FOLDER", help="default: %(default)s")
    _add_probe_tokens(parser)
    options = parser.parse_intermixed_args(arguments)
    paths, weights = find_runs(options.runs), named_weights(options.runs)
    from freetf.experiments.report import check_folder
    from freetf.experiments.report.comparison import group_runs
    from freetf.experiments.report.paths import short_names
    from freetf.experiments.run_reader import read_run

    out = Path(options.out).expanduser()
    check_folder(out)
    runs = [
        replace(read_run(path), name=name, weights=weights.get(path.resolve()))
        for path, name in zip(paths, short_names(paths), strict=True)
    ]
    _report(group_runs(runs), out, options.probe_tokens)
    return 0


def compare(arguments: list[str]) -> int:
    parser = _sweep_parser(
        "compare",
        "runs/compare",
        "For each seed, trains the Free Transformer in both free-bits scopes, its baseline, and a baseline "
        "with one more block, on identical batches; then writes their report.",
    )
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"], metavar="SEED", help="default: 0 1 2")
    parser.add_argument(
        "--variant",
        type=_variant,
        action="append",
        default=[],
        metavar="'NAME:KEY=VALUE ...'",
        help="a further model; repeat it for more",
    )
    _add_probe_tokens(parser)
    options = parser.parse_intermixed_args(arguments)
    shared, seeds = overrides_and_seeds(options)
    from freetf.experiments.compare import compared_variants
    from freetf.experiments.report import check_folder
    from freetf.experiments.report.comparison import caveats, group_runs, summarise
    from freetf.experiments.report.paths import without_folders
    from freetf.experiments.run_reader import read_run
    from freetf.experiments.runner import train_variants

    out = Path(options.out).expanduser()
    check_folder(out / "report")
    check_output(results := out / "comparison.json", "overrides", "models", "warnings")
    variants = compared_variants(out, shared, seeds, options.variant)
    if status := train_variants([variant for _, variant in variants], options.jobs):
        return status
    groups = group_runs([read_run(variant.folder, name) for name, variant in variants])
    _report(groups, out / "report", options.probe_tokens)
    write_json(
        results,
        {"overrides": without_folders(shared), "models": summarise(groups), "warnings": caveats(groups)},
    )
    echo(f"Wrote {results}")
    return 0


def reproduce(arguments: list[str]) -> int:
    chosen = [word.partition("=")[2] for word in arguments if word.startswith("experiment=")]
    if chosen and chosen[-1] != "synthetic":
        return _benchmark(arguments, chosen[-1])
    options = _sweep_parser(
        "reproduce",
        "runs/synthetic",
        "Trains on the paper's synthetic task at four budgets and with no latent, measures what shared "
        "latents fix, and draws the picture. With experiment=checks, rules, rules_filler, position, noise or "
        "text_plan, it runs that benchmark and its controls.",
    ).parse_intermixed_args(arguments)
    from freetf.experiments.report.plots import MARK
    from freetf.experiments.reproduce import draw_picture, measure, synthetic_variants
    from freetf.experiments.runner import train_variants
    from freetf.inference.probes import task_entropy

    out = Path(options.out).expanduser()
    check_output(picture := out / "synthetic.png", MARK.encode())
    check_output(results := out / "synthetic.json", "entropy_per_sequence", "runs")
    variants = synthetic_variants(out, options.overrides)
    if status := train_variants(variants, options.jobs):
        return status
    rows, entropy = [measure(variant.folder) for variant in variants], task_entropy()
    _print_synthetic(rows, entropy)
    write_json(results, {"entropy_per_sequence": entropy, "runs": rows})
    check_output(picture, MARK.encode())  # training took a while
    with replacing(picture) as partial:
        partial.write_bytes(draw_picture(rows))
    echo(f"Wrote {results} and {picture}")
    return 0


def _sweep_parser(command: str, out: str, description: str) -> Parser:
    parser = Parser(command, f"{description} The same command resumes.")
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for every run; see `freetf train --help`")
    add("--out", default=out, metavar="FOLDER", help="default: %(default)s")
    add("--jobs", type=positive, default=1, metavar="N", help="runs to train at once")
    return parser


def _variant(text: str) -> tuple[str, list[str]]:
    name, _, rest = text.partition(":")
    try:
        overrides = shlex.split(rest)
    except ValueError:
        overrides = []
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name) or not overrides:
        raise argparse.ArgumentTypeError(
            f"must be 'NAME:KEY=VALUE KEY=VALUE', with a name of letters, digits and _.-, not {text!r}"
        )
    return name, overrides


def overrides_and_seeds(options: argparse.Namespace) -> tuple[list[str], list[int]]:
    """--seeds takes every word up to the next flag, so overrides that follow it end up there."""
    words = [word for word in options.seeds if "=" not in word]
    seeds = [int(word) for word in words if re.fullmatch("[0-9]+", word)]
    if not words or len(set(seeds)) < len(words):
        raise UserError(
            f"--seeds takes different whole numbers, as in --seeds 0 1 2, not {' '.join(words)!r}."
        )
    return options.overrides + [word for word in options.seeds if "=" in word], seeds


def _add_probe_tokens(parser: Parser) -> None:
    parser.add_argument(
        "--probe-tokens",
        type=lambda text: 0 if text == "0" else positive(text),
        default=PROBE_TOKENS,
        metavar="N",
        help="held-out tokens for reach and bits; 0 leaves those and diversity out (default: %(default)s)",
    )


def _report(groups: Sequence["Group"], out: Path, probe_tokens: int = PROBE_TOKENS) -> None:
    """Prints the tables and their caveats, and writes the page."""
    from freetf.experiments.report import PAGE, write_report
    from freetf.experiments.report.comparison import caveats, summarise, tables
    from freetf.experiments.run_reader import examine

    for table in tables(summarise(groups)):
        lines, columns = [table.header, *table.rows], shutil.get_terminal_size().columns
        width = sum(max(map(len, column)) + 3 for column in zip(*lines, strict=True))
        cut = max(2, len(table.header) - 3) if sys.stdout.isatty() and width > columns else len(table.header)
        # In two parts, since a terminal that is too narrow would cut the numbers short.
        for title, part in ((table.title, slice(1, cut)), ("(continued)", slice(cut, None))):
            header, *rows = ([line[0], *line[part]] for line in lines)
            if header[1:]:
                print_table(title, header, rows)
        echo(textwrap.fill(" ".join(table.notes), min(100, columns)))
    for warning in caveats(groups):
        log.warning(warning)
    findings = [examine(group.lead.path, probe_tokens, group.lead.weights) for group in groups]
    write_report(groups, findings, out)
    echo(f"Wrote {out / PAGE}")


def _print_synthetic(rows: list[dict[str, Any]], entropy: float) -> None:
    def shares(row: dict[str, Any], *names: str) -> str:
        return " / ".join("-" if row[name] is None else f"{row[name]:.2f}" for name in names)

    print_table(
        "The synthetic task",
        ["budget", "nll", "ce", "kl_bits", "well-formed", "position", "noise"],
        [
            [
                row["title"].removeprefix("κ = "),
                f"{row['nll_per_sequence']:.2f}",
                "-" if row["free_bits"] is None else f"{row['ce_per_sequence']:.2f}",
                f"{row['kl_bits']:.3f}",
                shares(row, "well_formed"),
                shares(row, "same_position", "different_position"),
                shares(row, "same_noise", "different_noise"),
            ]
            for row in rows
        ],
    )
    echo(
        f"nll and ce are in nats a sequence; the task's entropy is {entropy:.2f}.\n"
        "ce is no likelihood, and nll a loose bound with a latent: `freetf runs` ranks the runs.\n"
        "position and noise: agreement between samples with the same / different latents."
    )


_COLUMNS = ("pf_nll", "nll", "latent_gain")


def study(arguments: list[str]) -> int:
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
    from freetf.experiments.runner import Stopped
    from freetf.experiments.study import run_study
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


def _benchmark(arguments: list[str], experiment: str) -> int:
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
    from freetf.experiments.planning import draw_benchmark, run_benchmark
    from freetf.experiments.report.plots import MARK
    from freetf.experiments.runner import Stopped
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
