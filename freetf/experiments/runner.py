"""The runner of `compare`, `study` and `reproduce`: runs under one folder, each trained by `freetf train`."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freetf.config.compose import key_of
from freetf.console import PROGRESS_FILE
from freetf.data.corpus import Corpus
from freetf.distributed import STOP_SIGNALS, launched_rank
from freetf.errors import UserError
from freetf.io import read_json
from freetf.runs.folder import SUMMARY, RunFolder
from freetf.runs.ranking import Likelihood, read_likelihood
from freetf.runs.settings import as_settings
from freetf.runs.spec import RunSpec, make_spec

log = logging.getLogger(__name__)

TRAIN = (sys.executable, "-m", "freetf", "train")
BASELINE = "model.latent_bits=0"
# Keys that no experiment takes, with what to do instead.
REFUSED = {
    "run_dir": "use --out",
    "resume": "the same command resumes",
    "dry_run": "give it to `freetf train`",
}

Arms = Mapping[str, Sequence[str]]  # each model's overrides, by its name


class Experiment:
    """Runs in `out` that share some overrides. `jobs` of them train at once."""

    def __init__(self, out: Path, shared: Sequence[str], jobs: int = 1) -> None:
        if "${" in str(out):
            raise UserError(f"Hydra would read the ${{ in {out} as an interpolation: choose another --out.")
        self.out, self.shared, self.jobs = out, shared, jobs
        self.base = self.trial("shared", [])  # is never trained

    def trial(self, name: str, own: Sequence[str]) -> "Trial":
        """Checks a run's settings, and reads no data. Of two overrides of one key, the later holds."""
        words = [*self.shared, *own]
        keys = list(map(key_of, words))
        overrides = [word for place, word in enumerate(words) if keys[place] not in keys[place + 1 :]]
        with _naming_out():
            trial = Trial(self.out / name, overrides, make_spec(as_settings(overrides)))
            RunFolder(trial.folder).refuse_if_different(trial.spec.resolved())
        return trial

    def train(self, arms: Arms) -> list["Trial"]:
        """Trains one run of each arm, unless it has finished. All are checked before the first starts."""
        trials = [self.trial(name, own) for name, own in arms.items()]
        for trial in trials:  # here, so that jobs do not wait for each other's data, nor fail one by one
            trial.prepare()
        waiting = [trial for trial in trials if not (trial.finished and trial.estimated)]
        if len(waiting) < len(trials):
            log.info(f"{len(trials) - len(waiting)} of {len(trials)} runs have already finished.")
        run_jobs({trial.folder.name: trial.arguments for trial in waiting}, self.jobs, self.out / "logs")
        if stopped := [trial.folder.name for trial in waiting if not trial.finished]:
            raise UserError(f"{', '.join(stopped)} stopped before the last step. The same command resumes.")
        return trials

    def train_seeds(self, arms: Arms, seeds: Sequence[int]) -> dict[str, list["Trial"]]:
        """Each arm's runs. They train seed by seed, so that a stop still leaves a whole comparison."""
        trials = self.train(
            {f"{name}-seed{seed}": [*own, f"seed={seed}"] for seed in seeds for name, own in arms.items()}
        )
        return {name: trials[place :: len(arms)] for place, name in enumerate(arms)}


@dataclass
class Trial:
    """One run of an experiment."""

    folder: Path
    overrides: list[str]
    spec: RunSpec

    def prepare(self) -> Corpus:
        """Prepares the data, which settles `train.steps`. Refuses a folder whose run had other data."""
        folder = RunFolder(self.folder)
        with _naming_out():
            corpus = self.spec.prepare_data(folder.stored_fingerprint())
            self.spec = self.spec.settled(corpus)
            corpus.require_batch(self.spec.settings.train.batch_size)
            folder.refuse_if_different(self.spec.resolved(), corpus.fingerprint)
        return corpus

    @property
    def arguments(self) -> list[str]:
        # With ./ before it, a relative path cannot pass for a quotation.
        return [*self.overrides, f"run_dir={'' if self.folder.is_absolute() else './'}{self.folder}"]

    @property
    def finished(self) -> bool:
        return RunFolder(self.folder).is_finished(self.spec.settings.train.steps)

    @property
    def likelihood(self) -> Likelihood | None:
        return read_likelihood(self.folder, self.spec.settings.train.steps)

    @property
    def estimated(self) -> bool:
        """Whether a finished run has the `pf_nll` that its settings ask for. Another job would add it."""
        train, stored = self.spec.settings.train, RunFolder(self.folder).settings()["train"]
        found = (self.likelihood or {}).get("particles"), stored.get("particle_tokens")
        return not train.particles or found == (train.particles, train.particle_tokens)

    def summary(self, needs: str = "nll") -> dict[str, Any]:
        """The finished run's summary.json, which must have the metric that the caller `needs`."""
        summary = read_json(self.folder / SUMMARY)
        if summary.get(needs) is None:
            raise UserError(
                f"{self.folder} has no {needs}. Once the cause is gone, the same command resumes."
            )
        return summary


def refuse_keys(overrides: Sequence[str], cures: Mapping[str, str]) -> None:
    """Refuses the keys that an experiment sets itself, and would otherwise replace in silence."""
    for key in map(key_of, overrides):
        if cure := cures.get(key, REFUSED.get(key)):
            raise UserError(f"this command takes no {key}: {cure}.")


@contextmanager
def _naming_out() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("another run_dir", "another --out")) from error


class Stopped(SystemExit):
    """Ends the command after stop signals, once the running jobs have saved."""

    def __init__(self, signals: Sequence[int]) -> None:
        super().__init__(128 + signals[0])
        self.signals = signals


def run_jobs(jobs: Mapping[str, list[str]], at_once: int, logs: Path) -> None:
    """Runs `freetf train` with each job's arguments. Jobs that run side by side write to `logs`/NAME.log.

    After a failure no further job starts, and those that are running go on to their end.
    """
    at_once = max(1, min(at_once, len(jobs)))
    processes: list[subprocess.Popen] = []
    failures: list[str] = []
    signals: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        signals.append(number)
        for process in processes:
            process.send_signal(number)

    def run(number: int, name: str) -> None:
        if signals or failures:
            return
        log_file = logs / f"{name}.log" if at_once > 1 else None
        where = f"; its log is {log_file}" if log_file else ""
        log.info(f"Run {number} of {len(jobs)}: {name}{where}")
        try:
            processes.append(process := _start(jobs[name], log_file, at_once))
        except OSError as error:
            return failures.append(f"the job {name} could not start: {error}")
        if signals:  # one came while it was being started
            process.send_signal(signals[0])
        if status := process.wait():
            failures.append(f"the job {name} ended with status {status}{where or '; its output is above'}")
            if not signals and any(other.returncode is None for other in processes):
                log.warning(f"{failures[-1]}. Waiting for the jobs that are running.")

    previous = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(run, range(1, len(jobs) + 1), jobs))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if signals:
        log.info(f"Stopped on {signal.Signals(signals[0]).name}. The same command resumes.")
        raise Stopped(signals)
    if failures:
        raise UserError(f"{', and '.join(failures)}. Once the cause is gone, the same command resumes.")


def _start(arguments: list[str], log_file: Path | None, at_once: int) -> subprocess.Popen:
    if log_file is None:
        return subprocess.Popen([*TRAIN, *arguments])
    import torch  # here, so that Hydra's sweep need not load it

    threads = str(max(1, torch.get_num_threads() // at_once))
    env = os.environ | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with log_file.open("ab") as out:
        return subprocess.Popen(
            [*TRAIN, *arguments], stdin=subprocess.DEVNULL, stdout=out, stderr=out, env=env
        )


def run_job(arguments: list[str], log_dir: Path) -> None:
    """Runs one job of Hydra's sweep. A stop signal takes effect here only once the job has saved, which
    lets submitit's handler requeue, and ends a local sweep. A job's tasks share `log_dir`.
    """
    name, progress = " ".join(arguments), log_dir.absolute() / "progress"
    if launched_rank() == 0:
        progress.unlink(missing_ok=True)
    os.environ[PROGRESS_FILE] = str(progress)
    try:
        run_jobs({name: arguments}, 1, log_dir)
    except Stopped as stop:
        # A preemption also sends SIGTERM, and is no reason to think that the next job will get no further.
        warned = set(stop.signals) == {signal.SIGUSR2} and callable(signal.getsignal(signal.SIGUSR2))
        if warned and not progress.exists():
            raise UserError(
                "the time limit came before the job had kept any work, so it is not requeued. "
                "Raise hydra.launcher.timeout_min, or run `freetf prepare` with the same arguments first."
            ) from None
        for number in dict.fromkeys(stop.signals):
            signal.raise_signal(number)
        raise UserError(f"the job {name} was stopped. The same command resumes.") from None
    finally:
        del os.environ[PROGRESS_FILE]
