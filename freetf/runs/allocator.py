"""Keeps the memory that one step on a CPU frees for the next."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # mallopt's parameters
KEPT_BYTES, LARGEST_REUSED = 2**30, 2**25  # the second is as far as glibc would raise it by itself
USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")


def keep_freed_memory() -> None:
    """glibc returns a step's activations to the system, and the next step faults every page in again.

    This changes the whole process, so the training command does it and the model does not.
    """
    chosen = any(name in os.environ for name in USERS_SETTINGS) or "malloc" in os.getenv("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not chosen:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, LARGEST_REUSED)
        mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
