"""This process's rank in a job, and how ranks share a result or an error. Importing this loads no torch."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from freetf.errors import SharedError, UserError

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)  # a job saves, then ends
TIMEOUT = timedelta(minutes=30)  # how long a rank waits for the others; the same as Lightning's
PARENT_PID = "FREETF_PARENT_PID"  # the variable by which rank 0 names itself to the ranks that it starts
LOST_RANK = (
    "another rank of this job has died or stopped answering ({}). If it left no message, it was killed, "
    "perhaps for lack of memory. The same command resumes."
)


def launched_rank() -> int:
    """The rank in the launcher's environment variables, which is known before the ranks have met."""
    # torchrun may run inside srun, and Lightning's launcher inside either: the innermost one decides.
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
    return int(next((os.environ[name] for name in names if name in os.environ), 0))


def has_peers() -> bool:
    """Whether a launcher started this process as one of several ranks."""
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))


def rank_and_size() -> tuple[int, int]:
    """The rank and size of torch's process group; (0, 1) without one."""
    dist = sys.modules.get("torch.distributed")
    return (dist.get_rank(), dist.get_world_size()) if dist and dist.is_initialized() else (0, 1)


def is_first_rank() -> bool:
    return rank_and_size()[0] == launched_rank() == 0


def on_every_rank(action: Callable[[], T], group: Any = None) -> list[T]:
    """Each rank's result of `action`. If it raises a UserError on any rank, all ranks raise."""
    try:
        result = action()
    except UserError as error:
        return _exchange(error, group)
    return _exchange(result, group)


def on_first_rank(action: Callable[[], T], group: Any = None) -> T:
    """Rank 0's result of `action`, which the other ranks do not run. If it raises a UserError, all raise."""
    results: list = on_every_rank(action if rank_and_size()[0] == 0 else lambda: None, group)
    return results[0]


@contextmanager
def failing_together() -> Iterator[None]:
    """`on_every_rank` for a block, which must make no collective call."""
    try:
        yield
    except UserError as error:
        _exchange(error)
    else:
        _exchange(None)


def _exchange(outcome: Any, group: Any = None) -> list:
    """All ranks' outcomes. Raises the first that is a UserError."""
    import torch.distributed as dist

    if not dist.is_initialized():
        if isinstance(outcome, UserError):
            raise outcome
        return [outcome]
    outcomes = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome, group)
    for found in outcomes:
        if isinstance(found, UserError):
            raise SharedError(str(found))
    return outcomes


def exit_status(status: int) -> int:
    """This rank's exit status after an ending that all ranks share: 0 on all but the first.

    A launcher kills its other processes once one has failed, perhaps before the first has said why.
    """
    return status if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_PROCID", "0")) == "0" else 0


def die_with_parent() -> None:
    """Ends a rank that Lightning started once its parent, rank 0, is killed. Nothing else would."""
    if os.environ.get("LOCAL_RANK", "0") == "0" or "RANK" in os.environ:
        return
    exit_with_parent(int(os.environ.get(PARENT_PID, os.getppid())), status=1)


def exit_with_parent(parent: int, status: int) -> None:
    """Ends this process with `status` once `parent` has ended, which it may have already."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(status)

    threading.Thread(target=watch, daemon=True).start()
