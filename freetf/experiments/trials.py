"""Small runs under one folder, with the controls of a fair comparison: tuned rates and equal time."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from freetf.data.corpus import Corpus
from freetf.errors import UserError
from freetf.experiments.variants import Variant, make_variant, refuse_keys
from freetf.inference.batches import model_inputs
from freetf.lightning.optimizers import build_optimizer
from freetf.model.transformer import FreeTransformer
from freetf.runs.capacity import Capacity
from freetf.runs.folder import SUMMARY
from freetf.runs.launch import find_cluster
from freetf.runs.train import train
from freetf.storage import read_json, write_json

log = logging.getLogger(__name__)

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
