"""This process's place in a job, as far as its environment tells before torch is loaded."""

import os
import threading
import time


def is_first_rank() -> bool:
    # torchrun may run inside srun, and Lightning's launcher inside either: the innermost one decides.
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
    return next((os.environ[name] for name in names if name in os.environ), "0") == "0"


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
