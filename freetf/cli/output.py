"""Commands' output: log messages, tables, and command lines to paste."""

import io
import logging
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from freetf.console import echo, shown
from freetf.distributed import LOST_RANK, is_first_rank


class _Handler(logging.Handler):
    """A log handler that looks its stream up each time, so that lines pass above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            echo(f"warning: {record.getMessage()}", file=sys.stderr)
        else:
            echo(record.getMessage())


def _report_lost_rank(record: logging.LogRecord) -> bool:
    """A log filter that turns the launcher's last line, about a failed rank, into an error message."""
    echo("error: " + LOST_RANK.format(record.getMessage().partition(". ")[0]), file=sys.stderr)
    return False


def set_up_logging() -> None:
    """Prints freetf's log messages on the first rank, and its warnings to standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # The summary quotes the user's text.
    logger = logging.getLogger("freetf")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def quiet_lightning() -> None:
    """Silences Lightning's notes. Call it after Lightning's import, which sets these levels."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    launcher = logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script")
    launcher.setLevel(logging.INFO)
    launcher.addFilter(_report_lost_rank)


def command_line(command: str, *arguments: str) -> str:
    """A freetf command to paste into a shell, in the style that this one was started in."""
    script = Path(sys.argv[0]).parent / f"{command}.py"
    if script.parent.name == "scripts" and script.is_file():
        return tool_line("python", str(script), *arguments)
    return tool_line("freetf", command, *arguments)


def tool_line(tool: str, *arguments: str) -> str:
    """A shell command that works even if the tool's environment is not activated."""
    path = Path(sys.prefix, "bin", tool)
    if path.exists() and str(path.parent) not in os.environ.get("PATH", "").split(os.pathsep):
        tool = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return shlex.join([tool, *arguments])


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_header=any(header))
    for name in header:
        table.add_column(Text(shown(name)))
    for row in rows:
        table.add_row(*(Text(shown(cell)) for cell in row))  # as Text, so that brackets are not markup
    echo(f"\n{title}")
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def print_metrics(title: str, metrics: Mapping[str, Any]) -> None:
    """Prints held-out metrics as a table, with their errors and meanings."""
    from freetf.weights.card import meanings

    def cell(source: Mapping[str, Any], name: str) -> str:
        value, error = source[name], source["stderr"].get(name)
        return (
            "not finite" if value is None else f"{value:.4f}" + ("" if error is None else f" ± {error:.4f}")
        )

    sources = metrics.get("sources", {})
    columns = [metrics, *sources.values()]
    rows = [
        [name, *(cell(source, name) for source in columns), meaning.replace("`", "")]
        for name, meaning in meanings(metrics).items()
        if name in metrics["stderr"] or (name == "code_bits" and name in metrics)
    ]
    for code in range(len(metrics.get("code_share", ()))):
        shares = (source["code_share"][code] for source in columns)
        cells = ["not finite" if share is None else f"{share:.1%}" for share in shares]
        rows.append([f"code_share/{code}", *cells, f"the examples that have code {code}"])
    print_table(
        f"{title}, {metrics['scored_tokens']:,} tokens", ["metric", "value", *sources, "meaning"], rows
    )
