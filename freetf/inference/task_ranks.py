"""The harness on several ranks: the first runs it alone, and all answer a share of its requests.

With the harness's own sharing every rank loads every task, and the ranks split a context's choices.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from freetf.console import counting
from freetf.distributed import on_every_rank, on_first_rank, rank_and_size
from freetf.errors import SharedError, UserError

T = TypeVar("T")
# Takes items and a function that it tells each share of them that is done. Returns a result for each item.
Worker = Callable[[list, Callable[[float], object]], Sequence]


class _Batch(NamedTuple):
    worker: str
    items: list
    keys: Sequence[Hashable]
    title: str


class RankPool:
    """The ranks, as a pool of named `workers`. The ranks of a `sharded` model all do all the work."""

    def __init__(self, workers: Mapping[str, Worker], sharded: bool) -> None:
        self.workers, self.sharded = workers, sharded
        self._others_wait = False  # for the first rank's next message

    def run_on_first_rank(self, program: Callable[[], T]) -> T:
        """The result or the error of `program`, on every rank. The others take part in its `map` calls."""
        rank, ranks = rank_and_size()
        if ranks == 1:
            return program()
        if rank:
            while isinstance(outcome := _from_first_rank(), _Batch):
                self.map(*outcome)
        else:
            self._others_wait = True
            try:
                outcome = program()
            except Exception as error:  # a task is a program, and may raise anything
                if not self._others_wait:
                    raise  # they have raised it too, or wait in mid-pass for this rank's shards
                failure = f"a task failed ({reason(error)}): check its file."
                outcome = SharedError(str(error) if isinstance(error, UserError) else failure)
            self._others_wait = False
            _from_first_rank(outcome)
        if isinstance(outcome, SharedError):
            raise outcome
        return outcome

    def map(self, worker: str, items: list, keys: Sequence[Hashable], title: str) -> list:
        """The worker's results for all items, under a progress bar. Items with one key share a rank."""
        leading, self._others_wait = self._others_wait, False
        if leading:
            _from_first_rank(_Batch(worker, items, keys, title))
        rank, ranks = (0, 1) if self.sharded else rank_and_size()
        owner = {key: number % ranks for number, key in enumerate(dict.fromkeys(keys))}
        mine = [index for index, key in enumerate(keys) if owner[key] == rank]

        def answer() -> Any:
            try:
                with counting(title, total=1) as advance:
                    results = self.workers[worker]([items[index] for index in mine], advance)
            except (RuntimeError, MemoryError) as error:
                return error  # all ranks raise it, or the others would wait for this one
            return dict(zip(mine, results, strict=True))

        parts = on_every_rank(answer) if ranks > 1 else [answer()]
        for part in parts:
            if isinstance(part, Exception):
                raise part
        self._others_wait = leading
        return [parts[owner[key]][index] for index, key in enumerate(keys)]


def reason(error: Exception) -> str:
    """An exception as one short line."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _from_first_rank(message: Any = None) -> Any:
    """The first rank's message. It travels in a list, since a bare error would be raised."""
    return on_first_rank(lambda: [message])[0]
