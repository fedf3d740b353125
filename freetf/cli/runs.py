"""`freetf runs`: a table of runs with their state, score and differing settings."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from freetf.cli.flags import Parser
from freetf.console import echo
from freetf.runs.listing import RunStatus, differing_settings, find_runs, rank_by_text, read_status
from freetf.runs.ranking import RANK_NOTE, UNRANKED_NOTE, UNSCORED_NOTE, estimate, with_error

KEYS_IN_FULL = 6  # with more differing keys than this, a run shows only those in which it stands out


def run(arguments: list[str]) -> int:
    parser = Parser(
        "runs", "Lists runs with their state and differing settings, and ranks those that share a text."
    )
    parser.add_argument(
        "folders", nargs="*", default=["runs"], metavar="FOLDER", help="a run, or a folder above some (runs/)"
    )
    print_runs(find_runs(parser.parse_args(arguments).folders, damaged=True))
    return 0


def print_runs(paths: Sequence[Path]) -> None:
    """A line for each run, which is never wrapped or cut, so that its path can be pasted and grep works."""
    runs = [read_status(path) for path in paths]
    texts = rank_by_text(runs)
    numbered = [(number, run) for number, alike in enumerate(texts, 1) for run in alike]
    numbered += [(0, run) for run in runs if not run.likelihood]
    usual = differing_settings(runs)
    brief = len(usual) > KEYS_IN_FULL

    def cells(text: int, run: RunStatus) -> dict[str, Any]:
        own = {key: run.settings.get(key) for key in usual if run.settings}
        return {
            "run": _spelled(str(run.path)),
            "state": run.state,
            "step": run.step is not None and f"{run.step}/{run.settings['train.steps']}",
            "text": len(texts) > 1 and text,
            "rank": run.rank,
            "pf_nll": run.likelihood and with_error(estimate([run.likelihood])),
            "behind": run.behind and with_error(run.behind, "+.4f"),
            "nll": run.nll and with_error(run.nll),
            "settings": _keys({key: value for key, value in own.items() if not brief or value != usual[key]}),
        }

    found = [cells(*entry) for entry in numbered]
    header = [name for name in found[0] if any(row[name] for row in found)]
    rows = [header, *([str(row[name] or "-") for name in header] for row in found)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    notes = [f"Where no other is shown: {_keys(usual)}"] if brief else []
    if "rank" in header:
        notes.append(f"{RANK_NOTE} The errors cover the text, and not the luck of training.")
    if len(texts) > 1:
        notes.append("Figures and ranks compare only between runs with the same number under text.")
    if len(runs) > 1 and not all(run.rank for run in runs):
        notes.append(
            f"Runs without a rank are in no order of merit, and nll does not give one. {UNRANKED_NOTE}"
        )
    if any(run.state == "finished" and not run.likelihood for run in runs):
        notes.append(UNSCORED_NOTE)
    notes += [f"{_spelled(str(run.path))}: {run.reason}" for run in runs if run.reason]
    echo(*lines, sep="\n")
    if notes:
        echo("", *notes, sep="\n")


def _keys(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={_spelled(value)}" for key, value in values.items())


def _spelled(value: Any) -> str:
    """The value as one word."""
    if isinstance(value, str) and not re.search(r"\s", value):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
