"""`freetf runs`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from freetf.cli.flags import Parser
from freetf.runs.listing import Standing, best_first, differing_settings, find_runs, read_standing
from freetf.terminal import echo

KEYS_IN_FULL = 6  # with more differing keys than this, a run shows only those in which it stands out


def run(arguments: list[str]) -> int:
    parser = Parser("runs", "Lists runs, best first, with their state and the settings in which they differ.")
    parser.add_argument(
        "folders", nargs="*", default=["runs"], metavar="FOLDER", help="a run, or a folder above some (runs/)"
    )
    print_runs(find_runs(parser.parse_args(arguments).folders, damaged=True))
    return 0


def print_runs(paths: Sequence[Path]) -> None:
    """A line for each run, which is never wrapped or cut, so that its path can be pasted and grep works."""
    runs = best_first([read_standing(path) for path in paths])
    usual = differing_settings(runs)
    brief = len(usual) > KEYS_IN_FULL

    def row(run: Standing) -> list[str]:
        own = {key: run.settings.get(key) for key in usual if run.settings}
        return [
            _spelled(str(run.path)),
            run.state,
            "-" if run.step is None else f"{run.step}/{run.settings['train.steps']}",
            *(f"{run.scores[name]:.4f}" if name in run.scores else "-" for name in ("nll", "bits_per_byte")),
            _keys({key: value for key, value in own.items() if not brief or value != usual[key]}),
        ]

    rows = [["run", "state", "step", "nll", "bits_per_byte", "settings" * bool(usual)], *map(row, runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]
    notes = [f"Where no other is shown: {_keys(usual)}"] * brief
    if len({run.held_out for run in runs if run.scores}) > 1:
        notes.append("The runs are scored on different held-out text, so not all of their scores compare.")
    notes += [f"{_spelled(str(run.path))}: {run.reason}" for run in runs if run.reason]
    echo(*lines, *[""] * bool(notes), *notes, sep="\n")


def _keys(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={_spelled(value)}" for key, value in values.items())


def _spelled(value: Any) -> str:
    if isinstance(value, str) and not re.search(r"\s", value):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
