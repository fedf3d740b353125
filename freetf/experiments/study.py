"""Does the latent beat the baseline? Tuned models and their controls, scored by the particle filter."""

import logging
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

import torch

from freetf.errors import UserError
from freetf.experiments.report.paired import paired_difference
from freetf.experiments.variants import Variant, make_variant, refuse_keys
from freetf.inference.batches import model_inputs
from freetf.lightning.optimizers import build_optimizer
from freetf.model.transformer import FreeTransformer
from freetf.runs.capacity import Capacity
from freetf.runs.folder import SUMMARY
from freetf.runs.launch import find_cluster
from freetf.runs.likelihood import read_likelihood
from freetf.runs.spec import RunSpec
from freetf.runs.train import train
from freetf.storage import read_json, write_json

log = logging.getLogger(__name__)

# Small enough for a hundred runs in an hour on one core. Overrides may replace any of it.
DEFAULTS = """
model=free_tiny model.d_model=32 model.n_heads=2 model.d_ff=96 data.vocab_size=512 data.seq_len=32
train.steps=160 train.batch_size=16 optimizer.lr=0.02 train.particles=32 train.particle_tokens=8192
train.val_tokens=8192 train.val_every=1000000 train.checkpoint_every=1000000 train.sample_tokens=0 logger=none
""".split()  # noqa: SIM905
FIXED = ["trainer.accelerator=cpu", "trainer.devices=1"]
BASELINE = "model.latent_bits=0"
LONGER = 4  # times the steps, to see whether a gain lasts
TUNING_SEED = 1000
MOST_RATES = 7
TIMED_STEPS, WARM_UP_STEPS = 40, 3
METRICS = ("pf_nll", "nll", "pf_bits_per_byte", "latent_gain")
TIMING, FORMAT_VERSION = "timing.json", 1


class Stopped(Exception):
    """A signal stopped a run, which has saved."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


@dataclass
class Arm:
    """One model at one length, with a run for each seed."""

    name: str
    budget: float | None  # None: a baseline
    long: bool
    steps: int
    lr: float
    overrides: list[str]
    runs: list[dict[str, Any]] = field(default_factory=list)


def run_study(
    out: Path,
    corpora: Sequence[str],
    seeds: Sequence[int],
    budgets: Sequence[float],
    overrides: Sequence[str],
) -> dict[str, Any]:
    """Trains whatever `out` lacks, and returns the results. A corpus is "stdlib" or a path."""
    if TUNING_SEED in seeds:
        raise UserError(f"the seed {TUNING_SEED} tunes the learning rates: choose other --seeds.")
    names = [re.sub(r"[^\w-]", "_", Path(corpus).absolute().stem) or "files" for corpus in corpora]
    if len(set(names)) < len(names):
        raise UserError(
            f"the corpora would share a folder, as their names are {', '.join(names)}: rename one."
        )
    studies = {}
    for name, corpus in zip(names, corpora, strict=True):
        data = ["data=stdlib"] if corpus == "stdlib" else ["data=files", f"data.path={corpus}"]
        studies[name] = CorpusStudy(out / name, data, overrides)
    plans = {name: study.plan(budgets) for name, study in studies.items()}
    for seed in seeds:  # seed by seed, so that a study that is cut short holds one of fewer seeds
        for name, study in studies.items():
            for arm in plans[name]:
                arm.runs.append(study.run(arm, seed))
    results = {
        name: {"time_ratio": study.time_ratio(), "tuning": study.tuning} | summarise(plans[name])
        for name, study in studies.items()
    }
    scores: dict[Any, list[float]] = defaultdict(list)
    for arm in (arm for plan in plans.values() for arm in plan if arm.budget is not None and not arm.long):
        scores[arm.budget] += [run["pf_nll"] for run in arm.runs]
    best = min(scores, key=lambda budget: statistics.fmean(scores[budget]))
    return {"overrides": list(overrides), "seeds": list(seeds), "corpora": results, "best_free_bits": best}


def summarise(arms: Sequence[Arm]) -> dict[str, Any]:
    """Each model's means over seeds, and each latent model's `pf_nll` less the others' of its length."""

    def describe(arm: Arm) -> dict[str, Any]:
        each = [run["filtered"] | {"latent_gain": run["latent_gain"]} for run in arm.runs]
        means = {name: statistics.fmean(run[name] for run in each) for name in METRICS}
        return {"name": arm.name, "long": arm.long, "steps": arm.steps, "lr": arm.lr} | means

    def difference(ours: Arm, other: Arm) -> dict[str, Any]:
        pairs = [(a["windows"], b["windows"]) for a, b in zip(ours.runs, other.runs, strict=True)]
        return {"model": ours.name, "minus": other.name, "long": ours.long} | paired_difference(pairs)

    pairs = [(a, b) for a, b in combinations(arms, 2) if a.budget is not None and a.long == b.long]
    return {"models": list(map(describe, arms)), "differences": [difference(*pair) for pair in pairs]}


class CorpusStudy:
    """The runs on one corpus, under one folder. They train in this process, as starting one takes longer."""

    def __init__(self, out: Path, data: Sequence[str], overrides: Sequence[str]) -> None:
        cpu_only = "it measures training time on one CPU process"
        refuse_keys(
            overrides,
            seed="use --seeds",
            init_from="a further block needs a model that starts from nothing",
            **dict.fromkeys(["data", "data.source", "data.path"], "use --corpus"),
            **dict.fromkeys(
                ["trainer", "trainer.strategy", "trainer.accelerator", "trainer.devices"], cpu_only
            ),
        )
        # Another preset brings its own sizes.
        chosen = any(override.startswith("model=") for override in overrides)
        defaults = [key for key in DEFAULTS if not (chosen and key.startswith("model."))]
        self.out, self.shared = out, [*defaults, *FIXED, *data, *overrides]
        self.spec = self._variant("settings", []).spec
        wanted = self.spec.settings.train
        if not (self.spec.model.latent_bits and wanted.particles and wanted.particle_tokens):
            raise UserError("the study needs model.latent_bits, train.particles and particle_tokens above 0.")
        Capacity.on(find_cluster(self.spec.settings.trainer), self.spec).checked_rows()
        self.corpus = self.spec.prepare_data()
        self.corpus.require_batch(self.spec.settings.train.batch_size)
        self.tuning: dict[str, dict[float, float]] = {}  # pf_nll by learning rate

    def plan(self, budgets: Sequence[float]) -> list[Arm]:
        """Tunes the model and the baseline by one rule at each length, and returns what is to be compared."""
        model, short = self.spec.model, self.spec.settings.train.steps
        deeper = [BASELINE, f"model.n_layers={model.n_layers + 1}"]
        arms, ratio = [], self.time_ratio()
        for long, steps in ((False, short), (True, LONGER * short)):
            lr, base_lr = self._tune("free", steps, []), self._tune("baseline", steps, [BASELINE])
            # With no budget the latent stays empty, which tells its gain from that of the aimed attention.
            for budget in sorted({model.free_bits, *([0] if long else budgets)}, reverse=True):
                arms.append(Arm(f"free-{budget:g}", budget, long, steps, lr, [f"model.free_bits={budget}"]))
            if not long:
                arms.append(Arm("baseline", None, long, steps, base_lr, [BASELINE]))
            arms.append(Arm("baseline-deeper", None, long, steps, base_lr, deeper))
            arms.append(Arm("baseline-same-time", None, long, round(ratio * steps), base_lr, [BASELINE]))
        return arms

    def run(self, arm: Arm, seed: int) -> dict[str, Any]:
        """The run's summary, with its likelihood.json under "windows"."""
        own = [*arm.overrides, f"train.steps={arm.steps}", f"optimizer.lr={arm.lr}", f"seed={seed}"]
        return self._train(f"{arm.name}-{arm.steps}-seed{seed}", own)

    def time_ratio(self) -> float:
        """The baseline's steps in the time of one of the model's. It is stored, as it decides their runs."""
        settings, path = self.spec.settings, self.out / TIMING
        timed: dict[str, Any] = {
            "model": asdict(self.spec.model),
            "batch": [settings.train.batch_size, settings.data.seq_len],
            "optimizer": settings.optimizer.name,
        }
        if not path.exists():
            baseline = self._variant("settings", [BASELINE]).spec
            baseline.fit_vocabulary(self.corpus.tokenizer.get_vocab_size(), self.corpus.eos_id)
            # In CPU time and by turns, so that other work on the machine slows both alike.
            turns = zip(self._step_seconds(self.spec), self._step_seconds(baseline), strict=True)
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

    def _step_seconds(self, spec: RunSpec) -> Iterator[float]:
        model, size = FreeTransformer(spec.model), spec.settings.train.batch_size
        optimizer = build_optimizer(dict(model.named_parameters()), spec.settings.optimizer)
        for step in range(WARM_UP_STEPS + TIMED_STEPS):
            start = time.process_time()
            batch = self.corpus.train_batch(range(step * size, (step + 1) * size), TUNING_SEED)
            model(**model_inputs(batch, model.device)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield time.process_time() - start

    def _tune(self, name: str, steps: int, overrides: list[str]) -> float:
        """Halves and doubles the learning rate until the best has a worse one on each side."""
        best, scores = self.spec.settings.optimizer.lr, self.tuning.setdefault(f"{name}-{steps}", {})
        while untried := [lr for lr in (best, best / 2, best * 2) if lr not in scores]:
            if len(scores) >= MOST_RATES:
                log.warning(f"{name} does best at the last rate tried: start from optimizer.lr={best:g}.")
                break
            for lr in untried:
                own = [*overrides, f"train.steps={steps}", f"optimizer.lr={lr}", f"seed={TUNING_SEED}"]
                scores[lr] = self._train(f"tuning/{name}-{steps}-lr{lr:g}", own)["pf_nll"]
            best = min(scores, key=scores.__getitem__)
        return best

    def _variant(self, name: str, own: Sequence[str]) -> Variant:
        return make_variant(self.out / name, [*self.shared, *own])

    def _train(self, name: str, own: Sequence[str]) -> dict[str, Any]:
        variant = self._variant(name, own)
        folder, settings = variant.folder, variant.spec.settings
        # A finished run is opened too: that checks its data, and makes up a missing estimate.
        if signal := train(settings, folder).signal:
            raise Stopped(signal)
        if not variant.finished:
            raise UserError(f"{folder} stopped before the last step. The same command resumes.")
        summary = read_json(folder / SUMMARY)
        if summary.get("pf_nll") is None:
            raise UserError(f"{folder} has no pf_nll. Once the cause is gone, the same command resumes.")
        return summary | {"windows": read_likelihood(folder, settings.train.steps)}
