"""Running the parts, each in a process group of its own and within a time limit. Needs Linux."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu.part import FAILED, MARK, NO_TIME
from benchmarks.processes import READY

CHECKOUT = Path(__file__).parents[2]
NOT_RUN, INTERRUPTED = "not run", "interrupted"
TURNS = 5  # timed calls of a measurement
STACK_SECONDS = 1  # before its limit, a part prints its stack
POLL_SECONDS = 0.05
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "offline"}


@dataclass
class Part:
    """A call to make in a new process, and afterwards its outcome."""

    name: str
    call: tuple[str, ...]  # MODULE:FUNCTION, and its arguments
    against: tuple[str, ...] = ()  # the measurements that this one is compared with
    status: str = NOT_RUN
    note: str = ""
    result: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    log: str = ""


class Job:
    """A part that has started. Its output goes to a file, so that it never waits for a reader."""

    def __init__(self, part: Part, seconds: float) -> None:
        self.part, self.started, self.limit, self.over = part, time.monotonic(), seconds, False
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115 (closed by `end`)
        warning = str(max(seconds - STACK_SECONDS, seconds / 2))
        self._process: Any = subprocess.Popen(
            [sys.executable, "-u", "-m", "benchmarks.gpu.part", warning, *part.call],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            bufsize=0,
            cwd=CHECKOUT,
            env=os.environ | OFFLINE,
            process_group=0,  # with its compile workers and loader workers
        )

    def output(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def give_turns(self) -> None:
        with suppress(BrokenPipeError), self._process.stdin as turns:
            turns.write(b"\n" * TURNS)

    def send(self, number: signal.Signals) -> None:
        if not self.over:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def poll(self) -> None:
        if (code := self._process.poll()) is not None:
            self.end(FAILED, f"exit status {code}" if code >= 0 else f"killed: {signal.strsignal(-code)}")
        elif time.monotonic() - self.started > self.limit:
            self.end(NO_TIME, f"stopped after {self.limit:.0f} s")

    def end(self, status: str, note: str = "") -> None:
        """Kills what is left. `status` and `note` hold unless the part has told its own outcome."""
        self.send(signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that hangs in the driver may not die
            self._process.wait(2)
        part, lines = self.part, self.output().split("\n")
        told = [json.loads(line.removeprefix(MARK)) for line in lines[:-1] if line.startswith(MARK)]
        part.result = told[-1] if told else {"status": status, "note": note}
        crashed = status == FAILED and self._process.returncode
        if told and crashed and part.result["status"] != FAILED:  # as it exited, which a job would too
            part.result |= {"status": FAILED, "note": f"it finished, and then: {note}"}
        part.status, part.note = part.result.pop("status"), part.result.pop("note")
        part.log = "\n".join(line for line in lines if line != READY and not line.startswith(MARK)).strip()
        part.seconds, self.over = time.monotonic() - self.started, True
        self._process.stdin.close()
        self._log.close()


class Schedule:
    """Starts jobs and watches their limits. On leaving it, none is alive."""

    def __init__(self, seconds: float, on_end: Callable[[Part], None]) -> None:
        self.deadline, self.on_end = time.monotonic() + seconds, on_end
        self.running: list[Job] = []

    def __enter__(self) -> "Schedule":
        return self

    def __exit__(self, *_: object) -> None:
        for job in self.running:
            job.send(signal.SIGKILL)
        for job in self.running:
            if not job.over:
                job.end(INTERRUPTED)

    def start(self, part: Part, seconds: float = float("inf")) -> Job | None:
        """None if no time is left."""
        if (left := self.deadline - time.monotonic()) <= 0:
            part.status, part.note = NO_TIME, "not started"
            self.on_end(part)
            return None
        with ThreadPoolExecutor(1) as thread:  # where no signal can come between the start and its record
            thread.submit(lambda: self.running.append(Job(part, min(seconds, left)))).result()
        return self.running[-1]

    def wait(self, until: Callable[[], bool]) -> None:
        while not until():
            time.sleep(POLL_SECONDS)
            for job in list(self.running):
                job.poll()
                if job.over:
                    self.running.remove(job)
                    self.on_end(job.part)

    def finish(self) -> None:
        self.wait(lambda: not self.running)

    def measure(self, part: Part, seconds: float) -> None:
        """The case is built, compiled and warmed up beside the other jobs, and then timed alone."""
        if (job := self.start(part, seconds)) is None:
            return
        self.wait(lambda: job.over or READY in job.output())
        with self._paused([other for other in self.running if other is not job]):
            if not job.over:
                job.give_turns()
            self.wait(lambda: job.over or MARK in job.output())
        self.wait(lambda: job.over)

    @contextmanager
    def _paused(self, jobs: list[Job]) -> Iterator[None]:
        for job in jobs:
            job.send(signal.SIGSTOP)
        try:
            yield
        finally:
            for job in jobs:
                job.send(signal.SIGCONT)
