"""`scripts/train.py` with its default logger, timed from outside by the lines of metrics.jsonl."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

POLL_SECONDS = 0.005


class Script:
    def __init__(self, overrides: list[str]) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._metrics, self._size = Path(self._folder.name, "metrics.jsonl"), 0
        script = Path(__file__).parents[1] / "scripts" / "train.py"
        self._job = subprocess.Popen(
            [sys.executable, str(script), *overrides, f"run_dir={self._folder.name}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=os.environ | {"WANDB_MODE": "offline"},
        )
        self.pid = self._job.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._job.kill()
        self._job.wait()
        self._folder.cleanup()

    def steps(self, count: int) -> list[float]:
        """Waits for so many more steps, and returns the seconds of each."""
        seconds = []
        for _ in range(count):
            start = time.perf_counter()
            while (size := self._metrics.stat().st_size if self._metrics.exists() else 0) == self._size:
                if self._job.poll() is not None:
                    raise RuntimeError("scripts/train.py ended early")
                time.sleep(POLL_SECONDS)
            seconds.append(time.perf_counter() - start)
            self._size = size
        return seconds

    def records(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._metrics.read_text().split("\n")[:-1]]
