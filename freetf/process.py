"""Settings of the whole process that speed a command up, and that the library leaves alone."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # mallopt's parameters
KEPT_BYTES = 2**30
# Before version 2.35, glibc refuses the second. It covers the gradient of a small model's 65,536 table rows.
LARGEST_REUSED = (2**25, 2**27)
USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")


def keep_freed_memory() -> None:
    """glibc returns a step's activations to the system, and the next step faults every page in again.

    This changes the whole process, so the training command does it and the model does not.
    """
    chosen = any(name in os.environ for name in USERS_SETTINGS) or "malloc" in os.getenv("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not chosen:
        mallopt = ctypes.CDLL(None).mallopt
        for size in LARGEST_REUSED:
            mallopt(M_MMAP_THRESHOLD, size)
        mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)


@contextmanager
def heavy_imports() -> Iterator[None]:
    """A block that imports torch with the garbage collector paused.

    Imports make millions of objects that live for good, which the collector would scan again and again.
    This changes the whole process, so commands do it and the library does not.
    """
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
