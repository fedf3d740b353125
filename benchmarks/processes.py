"""Processes that take turns, so that a machine whose speed drifts treats them alike. Needs Linux."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

READY = "ready for a turn"
SETTLE_SECONDS = 0.05  # a finished case's OpenMP threads spin for a while, at the next one's cost


class Skipped(Exception):
    """The case cannot run on this machine, through no fault of freetf's. The message says what it needs."""


@contextmanager
def paused(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def peak_resident() -> int:
    """Bytes, of this process. Not ru_maxrss, which starts from the size of the parent."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def wait_for_turn() -> bool:
    """In a case's process: blocks until its next turn. False if there is none."""
    print(READY, flush=True)
    return bool(sys.stdin.readline())


class CaseProcess:
    """One case, set up and warm. It computes only within `turn` and `finish`."""

    def __init__(self, name: str, device: str) -> None:
        self.name, self._errors = name, tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by `finish`)
        self._job: Any = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.cases", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env=os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
            cwd=Path(__file__).parents[1],
        )
        self._wait()

    def turn(self) -> None:
        if self._ready:
            time.sleep(SETTLE_SECONDS)
            print(file=self._job.stdin, flush=True)
            self._wait()

    def finish(self) -> dict[str, Any] | None:
        """Its result, or None once the failure has been printed."""
        output, _ = self._job.communicate()
        with self._errors as file:
            file.seek(0)
            errors = file.read()
        if self._job.returncode:
            cure = "\nInstall the peers: pip install '.[benchmarks]'" * ("ModuleNotFoundError" in errors)
            print(f"{self.name} failed:", *errors.strip().splitlines()[-3:], cure, file=sys.stderr)
            return None
        return json.loads(output.splitlines()[-1])

    def _wait(self) -> None:
        self._ready = any(line.strip() == READY for line in self._job.stdout)
