"""Training jobs as processes of their own, so that each can start its own ranks."""

import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from freetf.runs.stopping import STOP_SIGNALS

TRAIN = (sys.executable, "-m", "freetf", "train")


@contextmanager
def passing_on_signals(processes: Iterable[subprocess.Popen]) -> Iterator[list[int]]:
    """Sends each stop signal to the processes, a collection that may change. Yields the signals so far."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        for process in list(processes):
            process.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_job(overrides: list[str]) -> int:
    """Runs `freetf train` and returns its exit status.

    A stop signal is passed on, and takes effect here only once the job has saved. That lets submitit's
    handler requeue, and ends a local sweep.
    """
    with subprocess.Popen([*TRAIN, *overrides]) as job, passing_on_signals([job]) as received:
        status = job.wait()
    for noted in dict.fromkeys(received):
        signal.raise_signal(noted)
    return status if status >= 0 else 128 - status
