"""Training jobs as processes of their own, so that each can start its own ranks."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from freetf.errors import UserError
from freetf.progress import PROGRESS_FILE
from freetf.ranks import STOP_SIGNALS, launched_rank

log = logging.getLogger(__name__)

TRAIN = (sys.executable, "-m", "freetf", "train")


def run_job(overrides: list[str], log_dir: Path) -> int:
    """Returns the exit status of `freetf train`. A stop signal takes effect here only once the job has
    saved, which lets submitit's handler requeue, and ends a local sweep. A job's tasks share `log_dir`.
    """
    progress = log_dir.absolute() / "progress"
    if launched_rank() == 0:
        progress.unlink(missing_ok=True)
    env = os.environ | {PROGRESS_FILE: str(progress)}
    with subprocess.Popen([*TRAIN, *overrides], env=env) as job, _passing_on_signals([job]) as received:
        status = job.wait()
    # A preemption also sends SIGTERM, and is no reason to think that the next attempt will get no further.
    warned = set(received) == {signal.SIGUSR2} and callable(signal.getsignal(signal.SIGUSR2))
    if warned and not progress.exists():
        raise UserError(
            "the time limit came before the job had kept any work, so it is not requeued. "
            "Raise hydra.launcher.timeout_min, or run `freetf prepare` with the same arguments first."
        )
    for number in dict.fromkeys(received):
        signal.raise_signal(number)
    return status if status >= 0 else 128 - status


def run_jobs(jobs: Mapping[Path, list[str]], at_once: int) -> int:
    """Takes each run's overrides by its folder. Returns 0, or the exit status after a stop signal.

    After a failure no further job starts, and those that are running go on to their end.
    """
    at_once = max(1, min(at_once, len(jobs)))
    processes: list[subprocess.Popen] = []
    failures: list[str] = []

    def run(number: int, folder: Path) -> None:
        if received or failures:
            return
        log_file = folder.parent / "logs" / f"{folder.name}.log" if at_once > 1 else None
        where = f"; its log is {log_file}" if log_file else ""
        log.info(f"Run {number} of {len(jobs)}: {folder.name}{where}")
        try:
            processes.append(process := _start(jobs[folder], log_file, at_once))
        except OSError as error:
            return failures.append(f"the job {folder.name} could not start: {error}")
        if received:  # while it was being started
            process.send_signal(received[0])
        if status := process.wait():
            failures.append(
                f"the job {folder.name} ended with status {status}{where or '; its output is above'}"
            )
            if not received and any(other.returncode is None for other in processes):
                log.warning(f"{failures[-1]}. Waiting for the jobs that are running.")

    with _passing_on_signals(processes) as received, ThreadPoolExecutor(at_once) as pool:
        list(pool.map(run, range(1, len(jobs) + 1), jobs))
    if received:
        log.info(f"Stopped on {signal.Signals(received[0]).name}. The same command resumes.")
        return 128 + received[0]
    if failures:
        raise UserError(f"{', and '.join(failures)}. Once the cause is gone, the same command resumes.")
    return 0


def _start(overrides: list[str], log_file: Path | None, at_once: int) -> subprocess.Popen:
    if log_file is None:
        return subprocess.Popen([*TRAIN, *overrides])
    import torch  # here, so that Hydra's sweep need not load it

    threads = str(max(1, torch.get_num_threads() // at_once))
    env = os.environ | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with log_file.open("ab") as out:
        return subprocess.Popen(
            [*TRAIN, *overrides], stdin=subprocess.DEVNULL, stdout=out, stderr=out, env=env
        )


@contextmanager
def _passing_on_signals(processes: list[subprocess.Popen]) -> Iterator[list[int]]:
    """Sends each stop signal to the processes, so that they save. Yields the signals so far."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        for process in processes:
            process.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
