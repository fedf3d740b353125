"""Several training jobs, a few at a time."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from freetf.cli.jobs import TRAIN, passing_on_signals
from freetf.errors import UserError
from freetf.storage import write_error

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


@dataclass
class Job:
    name: str
    overrides: list[str]
    log_file: Path  # used only beside other jobs; alone, a job has the terminal


def run_jobs(jobs: Sequence[Job], at_once: int) -> int:
    """Returns 0, or the exit status after a stop signal, which the running jobs get too so that they save.

    After a failure no further job starts, and those that are running go on to their end.
    """
    at_once = min(at_once, len(jobs))
    waiting = list(jobs)
    running: dict[subprocess.Popen, Job] = {}
    failures: list[str] = []

    with ExitStack() as stack:
        received = stack.enter_context(passing_on_signals(running))
        stack.callback(_end, running)
        while running or (waiting and not received and not failures):
            if waiting and len(running) < at_once and not received and not failures:
                job = waiting.pop(0)
                where = f"; its log is {job.log_file}" if at_once > 1 else ""
                log.info(f"Run {len(jobs) - len(waiting)} of {len(jobs)}: {job.name}{where}")
                process = _start(job, at_once)
                running[process] = job
                if received:  # while it was being started
                    process.send_signal(received[0])
                continue
            time.sleep(POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                job = running.pop(process)
                if process.returncode:
                    where = f"its log is {job.log_file}" if at_once > 1 else "its output is above"
                    failures.append(f"the job {job.name} ended with status {process.returncode}; {where}")
                    if running and not received:
                        log.warning(f"{failures[-1]}. Waiting for the jobs that are running.")
    if received:
        log.info(f"Stopped on {signal.Signals(received[0]).name}. The same command resumes.")
        return 128 + received[0]
    if failures:
        raise UserError(f"{', and '.join(failures)}. Once the cause is gone, the same command resumes.")
    return 0


def _end(running: Iterable[subprocess.Popen]) -> None:
    """Jobs are left running only after an error of our own."""
    for process in running:
        process.terminate()
        process.wait()


def _start(job: Job, at_once: int) -> subprocess.Popen:
    command = [*TRAIN, *job.overrides]
    if at_once == 1:
        return subprocess.Popen(command)
    threads = str(max(1, torch.get_num_threads() // at_once))
    try:
        job.log_file.parent.mkdir(parents=True, exist_ok=True)
        output = job.log_file.open("ab")
    except OSError as error:
        raise write_error(job.log_file, error) from error
    with output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads},
        )
