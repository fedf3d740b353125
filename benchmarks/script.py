"""`scripts/train.py` with its default logger, timed from outside by the lines of metrics.jsonl."""

import ctypes
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

IN_CLOSE_WRITE = 8
CHECKOUT = Path(__file__).parents[1]


class Script:
    def __init__(self, overrides: list[str], checkout: Path = CHECKOUT) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._metrics, self._size = Path(self._folder.name, "metrics.jsonl"), 0
        # Polling the file would take the cores from the job that is being timed.
        libc = ctypes.CDLL(None, use_errno=True)
        self._events = libc.inotify_init()
        if libc.inotify_add_watch(self._events, os.fsencode(self._folder.name), IN_CLOSE_WRITE) < 0:
            raise OSError(ctypes.get_errno(), "cannot watch the run folder")
        script = checkout / "scripts" / "train.py"
        self._job = subprocess.Popen(
            [sys.executable, str(script), *overrides, f"run_dir={self._folder.name}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=os.environ | {"WANDB_MODE": "offline", "PYTHONPATH": str(checkout)},
        )
        self.pid = self._job.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._job.kill()
        self._job.wait()
        os.close(self._events)
        self._folder.cleanup()

    def steps(self, count: int) -> list[float]:
        """Waits for so many more steps, and returns the seconds of each."""
        seconds = []
        for _ in range(count):
            start = time.perf_counter()
            while (size := self._metrics.stat().st_size if self._metrics.exists() else 0) == self._size:
                if self._job.poll() is not None:
                    raise RuntimeError("scripts/train.py ended early")
                if select.select([self._events], [], [], 1)[0]:
                    os.read(self._events, 2**16)
            seconds.append(time.perf_counter() - start)
            self._size = size
        return seconds

    def records(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._metrics.read_text().split("\n")[:-1]]
