"""What makes a baseline a fair control: a further block, the model's training time, and a tuned rate."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import torch

from freetf.errors import UserError
from freetf.experiments.runner import BASELINE, Experiment, Trial, refuse_keys
from freetf.inference.batches import model_inputs
from freetf.io import read_json, write_json
from freetf.lightning.optimizers import build_optimizer
from freetf.model.transformer import FreeTransformer
from freetf.process import keep_freed_memory
from freetf.runs.capacity import Capacity
from freetf.runs.cluster import find_cluster

log = logging.getLogger(__name__)

TUNING_SEED, MOST_RATES = 1000, 7
TIMING, FORMAT_VERSION = "timing.json", 1
WARM_UP_STEPS, TIMED_STEPS = 3, 40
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
    as_timed = ["trainer.accelerator=cpu", "trainer.devices=1", "trainer.precision=fp32"]
    return Experiment(out, [*defaults, *as_timed, *overrides], jobs)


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
        Capacity.on(find_cluster(spec.settings.trainer), spec).checked_rows()
        keep_freed_memory()  # as `freetf train` does
        turns = zip(*(_step_times(experiment.trial("timing", own)) for own in ([], baseline)), strict=True)
        ratio = median([ours / theirs for ours, theirs in turns][WARM_UP_STEPS:])
        write_json(path, {"format_version": FORMAT_VERSION, "ratio": ratio, "timed": timed})
    stored = read_json(path, FORMAT_VERSION)
    for key, value in stored["timed"].items():
        if not (value.items() <= timed[key].items() if key == "model" else value == timed.get(key)):
            raise UserError(f"{experiment.out} holds a study with another {key}: choose another --out.")
    return stored["ratio"]


def _step_times(trial: Trial) -> Iterator[float]:
    """The CPU seconds of each step of a model that is thrown away.

    Two models take their steps by turns, so that other work on the machine slows both alike. Whole runs
    cannot do that, and on a busy machine their ratio varies by a quarter.
    """
    corpus, size = trial.prepare(), trial.spec.settings.train.batch_size
    model = FreeTransformer(trial.spec.model)
    optimizer = build_optimizer(dict(model.named_parameters()), trial.spec.settings.optimizer)
    for step in range(WARM_UP_STEPS + TIMED_STEPS):
        start = time.process_time()
        batch = corpus.train_batch(range(step * size, (step + 1) * size), TUNING_SEED)
        model(**model_inputs(batch, model.device)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield time.process_time() - start
