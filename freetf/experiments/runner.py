"""Sets of runs under one folder, each trained as a process of its own."""

import logging
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from freetf.config.identity import resolved_settings
from freetf.config.loading import read_run_config
from freetf.console import PROGRESS_FILE
from freetf.data.corpus import Corpus
from freetf.distributed import STOP_SIGNALS, launched_rank
from freetf.errors import UserError
from freetf.inference.batches import model_inputs
from freetf.io import read_json, write_json
from freetf.lightning.optimizers import build_optimizer
from freetf.model.transformer import FreeTransformer
from freetf.runs.capacity import Capacity
from freetf.runs.cluster import find_cluster
from freetf.runs.folder import MODEL, SUMMARY, RunFolder
from freetf.runs.spec import RunSpec, make_spec
from freetf.runs.train import train
from freetf.weights.folder import CONFIG
from freetf.weights.locating import stored_step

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


@dataclass
class Variant:
    folder: Path
    overrides: list[str]
    spec: RunSpec

    @property
    def finished(self) -> bool:
        model = self.folder / MODEL
        exported = (model / CONFIG).is_file() and (self.folder / SUMMARY).is_file()
        return exported and stored_step(model) == self.spec.settings.train.steps


def _key(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def refuse_keys(overrides: Sequence[str], **cures: str) -> None:
    """For keys that a sweep sets itself, and would otherwise replace in silence."""
    cures |= {
        "run_dir": "use --out",
        "resume": "the same command resumes",
        "dry_run": "give it to `freetf train`",
    }
    cures |= {"resume": "the same command resumes"}
    for key in map(_key, overrides):
        if key in cures:
            raise UserError(f"this command takes no {key}: {cures[key]}.")


def make_variant(folder: Path, overrides: Sequence[str]) -> Variant:
    """Checks the settings, and reads no data. Of two overrides of one key, the later holds."""
    if "${" in str(folder):
        raise UserError(f"Hydra would read the ${{ in {folder} as an interpolation: choose another --out.")
    keys = [_key(override) for override in overrides]
    merged = [override for place, override in enumerate(overrides) if keys[place] not in keys[place + 1 :]]
    settings, _ = read_run_config(merged)
    with _naming_out():
        spec = make_spec(settings)
        RunFolder(folder).refuse_if_different(resolved_settings(spec))
    # With ./ before it, a relative path cannot pass for a quotation.
    return Variant(folder, [*merged, f"run_dir={'' if folder.is_absolute() else './'}{folder}"], spec)


def train_variants(variants: Sequence[Variant], at_once: int) -> int:
    """Returns 0 once every run is finished, or the exit status after a stop signal."""
    corpora: dict[str, Corpus] = {}
    for variant in variants:  # here, so that jobs do not wait for each other, nor fail one by one
        spec, begun = variant.spec, RunFolder(variant.folder).begun()
        if (
            origin := repr((spec.settings.data, spec.settings.init_from, spec.model.latent_init, begun))
        ) not in corpora:
            with _naming_out():
                corpora[origin] = spec.prepare_data(begun)
        corpus = corpora[origin]
        spec.fit_vocabulary(corpus.tokenizer.get_vocab_size(), corpus.eos_id)
        spec.fit_length(corpus.train_windows)
        corpus.require_batch(spec.settings.train.batch_size)
        with _naming_out():
            RunFolder(variant.folder).refuse_if_different(resolved_settings(spec), corpus.fingerprint)
    waiting = [variant for variant in variants if not variant.finished]
    if len(waiting) < len(variants):
        log.info(f"{len(variants) - len(waiting)} of {len(variants)} runs have already finished.")
    if status := run_jobs({variant.folder: variant.overrides for variant in waiting}, at_once):
        return status
    if stopped := [variant.folder.name for variant in waiting if not variant.finished]:
        raise UserError(f"{', '.join(stopped)} stopped before the last step. The same command resumes.")
    return 0


@contextmanager
def _naming_out() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("another run_dir", "another --out")) from error


BASELINE = "model.latent_bits=0"
TUNING_SEED = 1000
MOST_RATES = 7
TIMED_STEPS, WARM_UP_STEPS = 40, 3
TIMING, FORMAT_VERSION = "timing.json", 1


class Stopped(Exception):
    """A signal stopped a run, which has saved."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def refuse_tuning_seed(seeds: Sequence[int]) -> None:
    if TUNING_SEED in seeds:
        raise UserError(f"the seed {TUNING_SEED} tunes the learning rates: choose other --seeds.")


class Trials:
    """They train in this process, as starting one takes longer. The user's `overrides` follow `defaults`."""

    def __init__(self, out: Path, defaults: Sequence[str], overrides: Sequence[str]) -> None:
        cpu_only = "it measures training time on one CPU process"
        refuse_keys(
            overrides,
            seed="use --seeds",
            init_from="a further block needs a model that starts from nothing",
            **dict.fromkeys(
                ["trainer", "trainer.strategy", "trainer.accelerator", "trainer.devices"], cpu_only
            ),
        )
        self.out, self.shared = out, [*defaults, "trainer.accelerator=cpu", "trainer.devices=1", *overrides]
        self.spec = self.variant("settings", []).spec
        self.tuning: dict[str, dict[float, float]] = {}  # scores by learning rate

    def variant(self, name: str, own: Sequence[str]) -> Variant:
        return make_variant(self.out / name, [*self.shared, *own])

    def prepare(self) -> Corpus:
        """Refuses what could not train, before any run starts."""
        Capacity.on(find_cluster(self.spec.settings.trainer), self.spec).checked_rows()
        corpus = self.spec.prepare_data()
        corpus.require_batch(self.spec.settings.train.batch_size)
        return corpus

    def train(self, name: str, own: Sequence[str]) -> dict[str, Any]:
        """The finished run's summary."""
        variant = self.variant(name, own)
        # A finished run is opened too: that checks its data, and makes up a missing estimate.
        if signal := train(variant.spec.settings, variant.folder).signal:
            raise Stopped(signal)
        if not variant.finished:
            raise UserError(f"{variant.folder} stopped before the last step. The same command resumes.")
        return read_json(variant.folder / SUMMARY)

    def tune(self, name: str, own: Sequence[str], score: Callable[[str, Sequence[str]], float]) -> float:
        """Halves and doubles the learning rate until the best has a worse one on each side.

        `score` trains a run, given its name and overrides; lower is better.
        """
        best, scores = self.spec.settings.optimizer.lr, self.tuning.setdefault(name, {})
        while untried := [lr for lr in (best, best / 2, best * 2) if lr not in scores]:
            if len(scores) >= MOST_RATES:
                log.warning(f"{name} does best at the last rate tried: start from optimizer.lr={best:g}.")
                break
            for lr in untried:
                scores[lr] = score(
                    f"tuning/{name}-lr{lr:g}", [*own, f"optimizer.lr={lr}", f"seed={TUNING_SEED}"]
                )
            best = min(scores, key=scores.__getitem__)
        return best

    def time_ratio(self, baseline: Sequence[str]) -> float:
        """The baseline's steps in the time of one of the model's. It is stored, as it decides their runs."""
        settings, path = self.spec.settings, self.out / TIMING
        timed: dict[str, Any] = {
            "model": asdict(self.spec.model),
            "batch": [settings.train.batch_size, settings.data.seq_len],
            "optimizer": settings.optimizer.name,
        }
        if not path.exists():
            # In CPU time and by turns, so that other work on the machine slows both alike.
            turns = zip(self._step_seconds([]), self._step_seconds(baseline), strict=True)
            ratio = statistics.median([ours / theirs for ours, theirs in turns][WARM_UP_STEPS:])
            write_json(path, {"format_version": FORMAT_VERSION, "ratio": ratio, "timed": timed})
        stored = read_json(path, FORMAT_VERSION)
        changed = [
            key
            for key, value in stored["timed"].items()
            if not (value.items() <= timed["model"].items() if key == "model" else value == timed.get(key))
        ]
        if changed:
            raise UserError(f"{self.out} holds a study with another {changed[0]}: choose another --out.")
        return stored["ratio"]

    def _step_seconds(self, own: Sequence[str]) -> Iterator[float]:
        spec = self.variant("settings", own).spec
        corpus, size = spec.prepare_data(), spec.settings.train.batch_size
        model = FreeTransformer(spec.model)
        optimizer = build_optimizer(dict(model.named_parameters()), spec.settings.optimizer)
        for step in range(WARM_UP_STEPS + TIMED_STEPS):
            start = time.process_time()
            batch = corpus.train_batch(range(step * size, (step + 1) * size), TUNING_SEED)
            model(**model_inputs(batch, model.device)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield time.process_time() - start
