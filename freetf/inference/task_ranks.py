"""The harness on several ranks: the first runs it alone, and the others help to answer its requests.

With the harness's own sharing every rank loads every task, and the ranks split a context's choices.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from freetf.distributed import rank_and_size
from freetf.errors import SharedError, UserError

T = TypeVar("T")

KINDS = ("loglikelihood", "loglikelihood_rolling", "generate_until")


class _Requests(NamedTuple):
    kind: str
    seed: int
    arguments: list[tuple]


def led_by_first_rank(work: Callable[[], T], adapter: Any = None) -> T:
    """Every rank gets the result or the error of `work`, which only the first runs.

    The others repeat each request that it makes of `adapter`, a HarnessModel, on their own.
    """
    rank, ranks = rank_and_size()
    if ranks == 1:
        return work()
    outcome = _follow(adapter) if rank else _lead(work, adapter)
    if isinstance(outcome, SharedError):
        raise outcome
    return outcome


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _lead(work: Callable[[], Any], adapter: Any) -> Any:
    listening = True

    def relay(kind: str, answer: Callable[[list], list], requests: list) -> list:
        nonlocal listening
        _broadcast(_Requests(kind, adapter.seed, [request.args for request in requests]))
        listening = False
        answers = answer(requests)
        listening = True
        return answers

    for kind in KINDS if adapter else ():
        setattr(adapter, kind, partial(relay, kind, getattr(adapter, kind)))
    try:
        outcome = work()
    except Exception as error:  # a task is a program, and may raise anything
        if not listening:  # the others have raised it too, or wait in mid-pass for this rank's shards
            raise
        outcome = SharedError(
            str(error)
            if isinstance(error, UserError)
            else f"a task failed ({reason(error)}): check its file."
        )
    finally:
        for kind in KINDS if adapter else ():
            delattr(adapter, kind)  # a cycle, which would keep the model alive
    return _broadcast(outcome)


def _follow(adapter: Any) -> Any:
    while isinstance(message := _broadcast(None), _Requests):
        adapter.seed = message.seed
        requests = [SimpleNamespace(args=args, task_name=None, doc_id=None) for args in message.arguments]
        getattr(adapter, message.kind)(requests)
    return message


def _broadcast(message: Any) -> Any:
    dist.broadcast_object_list(held := [message], 0)
    return held[0]
