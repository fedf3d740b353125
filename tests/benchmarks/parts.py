"""Parts that misbehave, for the GPU check's runner."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.processes import wait_for_turn


def hang(file):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(file).write_text(f"{os.getpid()} {child.pid}")
    time.sleep(600)


def raises(text):
    raise RuntimeError(text)


def imports(name):
    __import__(name)


def dies():
    os.kill(os.getpid(), signal.SIGKILL)


def state(pid):
    """R or S, T if stopped, and Z if dead."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def reaches(pid, states):
    """A signal takes a moment to arrive."""
    for _ in range(1000):
        if state(pid) in states:
            return True
        time.sleep(0.01)
    return False


def watch(pid):
    warming = reaches(pid, "RS")
    return {"ran beside": warming, "alone": [reaches(pid, "T") for _ in iter(wait_for_turn, False)]}
