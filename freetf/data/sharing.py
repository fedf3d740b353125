"""Work in pieces, which any number of processes share by way of the cache's locks.

They need not know of each other, so a job's tasks, their helpers and a second job all share alike.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from freetf.console import progress
from freetf.data.cache import read_note, write_note, writing_cache
from freetf.distributed import is_first_rank
from freetf.errors import UserError

Note = dict[str, Any]
Show = Callable[[int], None]  # is told how much of a piece is done


class Task(Protocol):
    """One piece of the work."""

    @property
    def note(self) -> Path:
        """Where the facts of the finished piece are kept."""

    def exists(self, note: Note) -> bool:
        """Whether the files that `note` describes are there."""

    def run(self, room: int | None, show: Show) -> Note:
        """Writes the piece's files, stopping once it has filled `room`. The facts include its "size"."""


def share(tasks: Sequence[Task], limit: int | None, title: str, unit: str) -> list[Note]:
    """As `_share`, under a progress bar. The tasks' sizes are in this `unit`."""
    notes: list[Note] = []
    size = 0
    with progress(title, len(tasks) if len(tasks) > 1 else None, announce=is_first_rank()) as bar:

        def show(more: int) -> None:
            bar(len(notes), f"{(size + more) / 1e6:,.0f}M {unit}")

        for note in _share(tasks, limit, show):
            notes.append(note)
            size += note["size"]
            show(0)
    return notes


def _share(tasks: Sequence[Task], limit: int | None, show: Show) -> Iterator[Note]:
    """The notes of all tasks, or of the first ones whose sizes reach `limit`, whoever has run them.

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
    """The task's note; None if another process is at it."""

    def finished() -> Note | None:
        if not (note := read_note(task.note)) or not task.exists(note):
            return None
        overran = room is not None and note["size"] >= room and note["room"] != room
        return None if in_turn and overran else note

    if note := finished():
        return note
    with writing_cache(task.note.parent), suppress(Timeout), lock_of(task).acquire(timeout=-1 if wait else 0):
        if not (note := finished()):
            task.note.unlink(missing_ok=True)
            write_note(task.note, note := task.run(room, show) | {"room": room})
    return note


def lock_of(task: Task) -> FileLock:
    return FileLock(f"{task.note}.lock")


def own_cores() -> int:
    """This task's share of the node's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def helpers(count: int, tasks: Sequence[Task], limit: int | None) -> Iterator[None]:
    """Further processes that share the tasks while the block lasts.

    Those of `multiprocessing` would run the user's script again, or be forked from a process with threads.
    """
    with ExitStack() as stack:
        for _ in range(count):
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
            command = [sys.executable, "-P", "-m", __name__]
            helper = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env=environment)
            stack.enter_context(helper)
            stack.callback(helper.kill)
            # From a thread, as the pipe is full until the helper has started.
            job = pickle.dumps((tasks, limit))
            threading.Thread(target=_send, args=(helper.stdin, job), daemon=True).start()
        yield


def _send(pipe: Any, job: bytes) -> None:
    rest = memoryview(job)
    with suppress(OSError, ValueError):  # The work was done before the helper was ready.
        while rest:
            rest = rest[pipe.write(rest) :]


def _help() -> None:
    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    # A piece that fails here is left to the parent, which meets the same fault and reports it.
    with suppress(Exception, KeyboardInterrupt):
        tasks, limit = pickle.load(sys.stdin.buffer)
        threading.Thread(target=end_with_parent, daemon=True).start()
        list(_share(tasks, limit, lambda _: None))
    os._exit(0)


if __name__ == "__main__":
    _help()
