"""Work in pieces, which any number of processes share by way of the cache's locks.

They need not know of each other, so a job's tasks, their helpers and a second job all share alike.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import Timeout

from freetf.console import progress
from freetf.data.cache import lock_for, read_note, write_note, writing_cache
from freetf.distributed import exit_with_parent, is_first_rank
from freetf.errors import UserError

Note = dict[str, Any]
Show = Callable[[int], None]  # is told how much of a piece is done


class Task(Protocol):
    """One piece of the work: a segment of text, or a shard."""

    @property
    def note(self) -> Path:
        """Where the facts of the finished piece are kept."""

    def exists(self, note: Note) -> bool:
        """Whether the files that `note` describes are there."""

    def run(self, room: int | None, show: Show) -> Note:
        """Writes the piece's files, stopping once it has filled `room`. The facts include its "size"."""


def run_shared(
    tasks: Sequence[Task], limit: int | None, title: str, unit: str, processes: int = 1
) -> list[Note]:
    """The notes of all tasks, or of the first ones whose sizes (in this `unit`) reach `limit`."""
    notes: list[Note] = []
    size = 0
    with (
        _helpers(processes - 1, tasks, limit),
        progress(title, len(tasks) if len(tasks) > 1 else None, announce=is_first_rank()) as bar,
    ):

        def show(more: int) -> None:
            bar(len(notes), f"{(size + more) / 1e6:,.0f}M {unit}")

        for note in _notes_in_order(tasks, limit, show):
            notes.append(note)
            size += note["size"]
            show(0)
    return notes


def _notes_in_order(tasks: Sequence[Task], limit: int | None, show: Show) -> Iterator[Note]:
    """Each task's note, whoever has run it. While another process has the next task, this one works ahead.

    A task that runs ahead of its turn cannot know its room. If it turns out to have had too much, it runs
    again. So the result is what one process would make, in order.
    """
    turn = ahead = 0
    room = room_ahead = limit
    while turn < len(tasks) and (room is None or room > 0):
        if ahead <= turn:
            ahead, room_ahead = turn + 1, room
        more = ahead < len(tasks) and (room_ahead is None or room_ahead > 0)
        if note := _finish(tasks[turn], room, show, in_turn=True, wait=not more):
            yield note
            turn, room = turn + 1, None if room is None else room - note["size"]
            continue
        try:
            note = _finish(tasks[ahead], room_ahead, show, in_turn=False, wait=False)
        except UserError:
            if limit is None:
                raise
            room_ahead = 0  # The fault may lie beyond the limit. If not, it comes up again in its turn.
        if note and room_ahead is not None:
            room_ahead -= note["size"]
        ahead += 1


def _finish(task: Task, room: int | None, show: Show, in_turn: bool, wait: bool) -> Note | None:
    """The task's note, after running the task if need be; None if another process is running it."""

    def finished() -> Note | None:
        if not (note := read_note(task.note)) or not task.exists(note):
            return None
        overran = room is not None and note["size"] >= room and note["room"] != room
        return None if in_turn and overran else note

    if note := finished():
        return note
    with writing_cache(task.note.parent), suppress(Timeout), lock_for(task.note).acquire(blocking=wait):
        if not (note := finished()):
            task.note.unlink(missing_ok=True)
            write_note(task.note, note := task.run(room, show) | {"room": room})
    return note


def own_cores() -> int:
    """This process's share of the node's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def _helpers(count: int, tasks: Sequence[Task], limit: int | None) -> Iterator[None]:
    """Further processes that share the tasks while the block lasts."""
    if count < 1:
        yield
        return
    # Those of `multiprocessing` would run the user's script again, or be forked from a process with threads.
    # `joblib.Parallel` would reuse earlier workers, whose umask may not suit this data.
    from joblib.externals.loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        count, initializer=exit_with_parent, initargs=(os.getpid(), 0), env={"OMP_NUM_THREADS": "1"}
    )
    try:
        for _ in range(count):
            pool.submit(_help, tasks, limit)
        yield
    finally:
        pool.shutdown(kill_workers=True)


def _help(tasks: Sequence[Task], limit: int | None) -> None:
    """A piece that fails here is left to the parent, which meets the same fault and reports it."""
    list(_notes_in_order(tasks, limit, lambda _: None))
