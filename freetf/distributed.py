"""This process's place in a job. Importing this does not load torch."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)  # a job saves, then ends
TIMEOUT = timedelta(minutes=30)  # how long a rank waits for the others; the same as Lightning's
LOST_RANK = (
    "another rank of this job has died or stopped answering ({}). If it left no message, it was killed, "
    "perhaps for lack of memory. The same command resumes."
)


def launched_rank() -> int:
    """As the launcher's environment tells it, which it does before the ranks have met."""
    # torchrun may run inside srun, and Lightning's launcher inside either: the innermost one decides.
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
    return int(next((os.environ[name] for name in names if name in os.environ), 0))


def has_peers() -> bool:
    """Whether a launcher started this process as one of several ranks."""
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))


def rank_and_size() -> tuple[int, int]:
    """Within torch's process group; (0, 1) without one."""
    dist = sys.modules.get("torch.distributed")
    return (dist.get_rank(), dist.get_world_size()) if dist and dist.is_initialized() else (0, 1)


def is_first_rank() -> bool:
    return rank_and_size()[0] == launched_rank() == 0


def exit_status(status: int) -> int:
    """For an ending that all ranks share. A launcher kills its other processes once one has failed,
    perhaps before the first has said why, so the status is left to the first.
    """
    return status if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_PROCID", "0")) == "0" else 0


def die_with_parent() -> None:
    """Rank 0 is the parent of the ranks that Lightning starts. If it is killed, nothing else ends them."""
    if os.environ.get("LOCAL_RANK", "0") == "0" or "RANK" in os.environ:
        return
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
