import os
import platform
import subprocess
import sys

import pytest

# Prints how many pages a second round of the same allocations has to fault in.
PROGRAM = """
import resource
from freetf.process import keep_freed_memory
keep_freed_memory()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**20 for _ in range(64)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_unless_the_user_has_set_the_allocator():
    plain = {key: value for key, value in os.environ.items() if not key.startswith(("MALLOC_", "GLIBC_"))}
    ours, users = (
        int(subprocess.check_output([sys.executable, "-c", PROGRAM], env=plain | settings))
        for settings in ({}, {"MALLOC_TRIM_THRESHOLD_": "0"})
    )
    assert 10 * ours < users
