"""Terminal output: users' text, escaped so that a terminal does not obey it, and the progress bar."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from freetf.distributed import is_first_rank

log = logging.getLogger(__name__)

Item = TypeVar("Item")

LINE_EVERY = 20  # seconds between two lines of progress in a log file
PROGRESS_FILE = "FREETF_PROGRESS_FILE"  # the environment variable
# All control characters but tabs and line ends, also as the undecodable bytes of a file's name.
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\udc80-\udc9f]|\r(?!\n)")


def shown(text: str, file: IO[str] | None = None) -> str:
    """`text` for `file` (standard output): exact, unless that is a terminal, which gets \\x1b for an ESC."""
    if not (file or sys.stdout).isatty():
        return text
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def echo(*values: object, sep: str = " ", end: str = "\n", file: IO[str] | None = None) -> None:
    """The package's only `print`, which ruff enforces. It flushes."""
    print(shown(sep.join(map(str, values)), file), end=end, file=file, flush=True)


def note_progress() -> None:
    """Tells the job's launcher of work on the disk that the next job need not repeat, such as a checkpoint.

    The exit status cannot: it is the same whether a signal killed the job or made it save.
    """
    if name := os.environ.get(PROGRESS_FILE):
        with suppress(OSError), Path(name).open("a") as file:
            file.write(".")


@contextmanager
def progress(
    title: str, total: float | None = None, announce: bool = False, file: IO[str] | None = None
) -> Iterator[Callable[..., None]]:
    """Yields `show(done, note="")`. The first rank draws the bar, if `file` (standard error) is a terminal.

    Anywhere else, `announce` prints the title once.
    """
    # Imported here, since a corpus that is cached shows nothing and should load at once.
    from rich import progress as bars
    from rich.console import Console

    console = Console(file=file or sys.stderr)
    if not (console.is_terminal and is_first_rank()):
        if announce:
            console.out(shown(f"{title}...", console.file), highlight=False)
        yield lambda done, note="": None
        return
    columns = [
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=14),
        bars.TextColumn("{task.fields[note]}", markup=False),
        bars.TimeRemainingColumn() if total else bars.TimeElapsedColumn(),
    ]
    with bars.Progress(
        *columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task(shown(title, console.file), total=total, note="")
        yield lambda done, note="": bar.update(task, completed=done, note=shown(note, console.file))


@contextmanager
def counting(title: str, total: float, logged: bool = False) -> Iterator[Callable[[float], None]]:
    """A bar that yields `advance(amount)`. If `logged`, a log file gets the title, and counts at times."""
    done, last_line, logged = 0.0, time.monotonic(), logged and not sys.stderr.isatty()

    def advance(amount: float) -> None:
        nonlocal done, last_line
        show(done := done + amount)
        if logged and done < total and time.monotonic() - last_line >= LINE_EVERY:
            log.info(f"{title}: {done:.0f} of {total}")
            last_line = time.monotonic()

    if logged:
        log.info(f"{title}...")
    with progress(title, total) as show:
        yield advance


def track(items: Sequence[Item], title: str) -> Iterator[Item]:
    """The items, under a logged bar."""
    with counting(title, len(items), logged=True) as advance:
        for item in items:
            yield item
            advance(1)
