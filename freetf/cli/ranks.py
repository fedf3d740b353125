"""This process's place in a job, as far as its environment tells before torch is loaded."""

import os


def is_first_rank() -> bool:
    return all(
        os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    )


def exit_status(status: int) -> int:
    """For an ending that all ranks share. Those that Lightning started leave the status to their parent,
    which it would otherwise kill in mid-sentence.
    """
    started_by_lightning = os.environ.get("LOCAL_RANK", "0") != "0" and "RANK" not in os.environ
    return 0 if started_by_lightning else status
