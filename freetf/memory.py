"""How much memory a device has, and what to say when it runs out. Importing this does not load torch."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from freetf.errors import UserError

# torch has a class of its own only for its GPU allocator's failure, and that one says "out of memory" too.
_EXHAUSTED = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED")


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
    """Bytes in all, free or not: of one GPU for "cuda", else of this machine or of its container."""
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
