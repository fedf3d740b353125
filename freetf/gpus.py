"""Which of this machine's GPUs torch can use. Importing this does not load torch."""

import logging
import os
import re
from functools import cache

from freetf.errors import UserError

_warn_once = cache(logging.getLogger(__name__).warning)


def count_gpus(accelerator: str = "auto") -> int:
    """For a job that asks for "cpu", "cuda" or "auto". GPUs that torch cannot use are an error for "cuda"."""
    import torch

    if (count := torch.cuda.device_count()) and (fault := _fault()):
        message = (
            f"torch {torch.__version__} cannot use this machine's GPU ({fault}): "
            "install a build of torch that suits the GPU and its driver, or update the driver."
        )
        if accelerator == "cuda":
            raise UserError(message)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Lightning would start CUDA, even for a fit on the CPU
        if accelerator == "auto":
            _warn_once(f"{message} Going on without it.")
        return 0
    return 0 if accelerator == "cpu" else count


def _fault() -> str | None:
    """Only a start tells. `device_count` does not ask CUDA, nor does `is_available` under Lightning."""
    import torch

    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return re.split(r"\.\s|\n", str(error))[0]
    major, minor = torch.cuda.get_device_capability(0)
    built = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if 10 * major + minor < min(built, default=0):
        return f"it has compute capability {major}.{minor}, and this build starts at {min(built) / 10}"
    return None
