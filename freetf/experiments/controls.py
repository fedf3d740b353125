"""What makes a baseline a fair control: a further block, the model's training time, and a tuned rate."""

import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch.callbacks import LambdaCallback

from freetf.errors import UserError
from freetf.experiments.runner import BASELINE, Experiment, Stopped, refuse_keys
from freetf.io import read_json, write_json
from freetf.runs.allocator import keep_freed_memory
from freetf.runs.train import train

log = logging.getLogger(__name__)

TUNING_SEED, MOST_RATES = 1000, 7
TIMING, FORMAT_VERSION = "timing.json", 1
TIMED_TURNS, TIMED_STEPS = 3, 16
REFUSED = {"seed": "use --seeds", "init_from": "a further block needs a model that starts from nothing"}
REFUSED |= dict.fromkeys(
    ["trainer", "trainer.strategy", "trainer.accelerator", "trainer.devices"],
    "it measures training time on one CPU process",
)


def controlled_experiment(
    out: Path, defaults: Sequence[str], overrides: Sequence[str], seeds: Sequence[int], jobs: int
) -> Experiment:
    """An experiment that can be timed and tuned. The user's `overrides` follow the `defaults`."""
    refuse_keys(overrides, REFUSED)
    if TUNING_SEED in seeds:
        raise UserError(f"the seed {TUNING_SEED} tunes the learning rates: choose other --seeds.")
    return Experiment(out, [*defaults, "trainer.accelerator=cpu", "trainer.devices=1", *overrides], jobs)


def deeper_baseline(experiment: Experiment) -> list[str]:
    """The overrides of a baseline with one more block, which stands in for the encoder's."""
    return [BASELINE, f"model.n_layers={experiment.base.spec.model.n_layers + 1}"]


def tune(experiment: Experiment, name: str, own: Sequence[str], metric: str) -> dict[float, float]:
    """Each tried learning rate's `metric`. Halves and doubles until the best has a worse one on each side."""
    best = experiment.base.spec.settings.optimizer.lr
    scores: dict[float, float] = {}
    while rates := [lr for lr in (best, best / 2, best * 2) if lr not in scores]:
        if len(scores) >= MOST_RATES:
            log.warning(f"{name} does best at the last rate tried: start from optimizer.lr={best:g}.")
            break
        arms = {
            f"tuning/{name}-lr{lr:g}": [*own, f"optimizer.lr={lr}", f"seed={TUNING_SEED}"] for lr in rates
        }
        for lr, trial in zip(rates, experiment.train(arms), strict=True):
            scores[lr] = trial.summary(metric)[metric]
        best = best_rate(scores)
    return scores


def best_rate(scores: dict[float, float]) -> float:
    return min(scores, key=scores.__getitem__)


def time_ratio(experiment: Experiment, baseline: Sequence[str]) -> float:
    """The baseline's steps in the time of one of the model's. It is stored, as it decides their runs."""
    spec, path = experiment.base.spec, experiment.out / TIMING
    timed: dict[str, Any] = {
        "model": asdict(spec.model),
        "batch": [spec.settings.train.batch_size, spec.settings.data.seq_len],
        "optimizer": spec.settings.optimizer.name,
    }
    if not path.exists():
        log.info("Timing the model and its baseline")
        keep_freed_memory()  # as `freetf train` does
        # In CPU time and by turns, so that other work on the machine slows both alike.
        turns = [_step_time(experiment, []) / _step_time(experiment, baseline) for _ in range(TIMED_TURNS)]
        write_json(path, {"format_version": FORMAT_VERSION, "ratio": median(turns), "timed": timed})
    stored = read_json(path, FORMAT_VERSION)
    for key, value in stored["timed"].items():
        if not (value.items() <= timed[key].items() if key == "model" else value == timed.get(key)):
            raise UserError(f"{experiment.out} holds a study with another {key}: choose another --out.")
    return stored["ratio"]


def _step_time(experiment: Experiment, own: Sequence[str]) -> float:
    """The median CPU seconds of a step, in a short run that is thrown away."""
    short = [f"train.steps={TIMED_STEPS}", "train.stop_at=null", "train.particles=0", "logger=none"]
    short += ["train.val_tokens=1", "train.sample_tokens=0"]
    starts: list[float] = []
    clock = LambdaCallback(on_train_batch_start=lambda *_: starts.append(time.process_time()))
    logging.disable(logging.WARNING)  # so short a run would be warned of a collapse
    try:
        with TemporaryDirectory() as folder:
            outcome = train(experiment.trial("timing", [*own, *short]).overrides, folder, callbacks=[clock])
    finally:
        logging.disable(logging.NOTSET)
    if outcome.signal:
        raise Stopped([outcome.signal])
    return median(end - start for start, end in pairwise(starts))
