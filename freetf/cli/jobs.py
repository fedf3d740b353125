"""Training jobs as processes of their own, so that each can start its own ranks."""

import signal
import subprocess
import sys

from freetf.training.stopping import STOP_SIGNALS


def run_job(overrides: list[str]) -> int:
    """Runs `freetf train` and returns its exit status.

    A stop signal is passed on, and takes effect here only once the job has saved. That lets submitit's
    handler requeue, and ends a local sweep.
    """
    received: list[int] = []
    with subprocess.Popen([sys.executable, "-m", "freetf", "train", *overrides]) as job:

        def pass_on(number: int, frame: object) -> None:
            received.append(number)
            job.send_signal(number)

        previous = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
        status = job.wait()
    for number, handler in previous.items():
        signal.signal(number, handler)
    for noted in dict.fromkeys(received):
        signal.raise_signal(noted)
    return status if status >= 0 else 128 - status
