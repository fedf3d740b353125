"""This machine's GPUs and memory. Importing this does not load torch."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from freetf.errors import UserError

# torch has a class of its own only for its GPU allocator's failure, and that one says "out of memory" too.
_EXHAUSTED = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED")
_warn_once = cache(logging.getLogger(__name__).warning)


def count_gpus(accelerator: str = "auto") -> int:
    """The usable GPUs of a job that asks for "cpu", "cuda" or "auto". For "cuda", others are an error."""
    import torch

    if (count := torch.cuda.device_count()) and (fault := _cuda_fault()):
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


def _cuda_fault() -> str | None:
    """Why torch cannot use the GPU, if so. `device_count` does not start CUDA, and so cannot tell."""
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


@cache
def compiler_fault(gpu: bool) -> str | None:
    """What torch.compile lacks for a GPU or for the CPU, if anything.

    A trial compilation would start Inductor's workers before a job has shielded them from signals.
    """
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch.utils._triton import triton_backend

    try:
        triton_backend() if gpu else get_cpp_compiler()  # Triton builds its driver from C as it starts
    except Exception as error:
        tools = "Triton, a C compiler and Python's headers" if gpu else "a C++ compiler"
        reason = re.split(r"\.\s|\n| \['", str(error))[0]  # without a whole command line
        return f"{tools} ({type(error).__name__}: {reason})"
    return None


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and _EXHAUSTED.search(str(error)) is not None
    )


@contextmanager
def explaining_memory(cure: str) -> Iterator[None]:
    """Turns a failed allocation, on any device, into a UserError. `cure` says what to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sizes = f" ({error})" if isinstance(error, MemoryError) and str(error) else ""
        raise UserError(f"out of memory{sizes}: {cure}.") from error


def device_memory(accelerator: str) -> int:
    """The total memory in bytes: of one GPU for "cuda", else of this machine or of its container."""
    if accelerator == "cuda":
        import torch

        return torch.cuda.get_device_properties(0).total_memory
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):  # Docker and SLURM set their limits on a control group
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # the file holds "max" where there is no limit
                limits.append(int(Path("/sys/fs/cgroup", level, "memory.max").read_text()))
    return min(limits)
