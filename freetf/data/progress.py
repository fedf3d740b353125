"""Progress of the slow steps, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(title: str, total_bytes: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of bytes done so far."""
    # Imported here, since a corpus that is cached shows nothing and should load at once.
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(f"{title}...", markup=False, highlight=False, soft_wrap=True)
    columns = [
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[done]}"),
        bars.TimeRemainingColumn() if total_bytes else bars.TimeElapsedColumn(),
    ]
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total_bytes, done="")
        yield lambda done: bar.update(task, completed=done, done=f"{done / 1e6:,.0f} MB")
