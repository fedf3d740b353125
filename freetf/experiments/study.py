"""Does the latent beat the baseline? Tuned models and their controls, scored by the particle filter."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

from freetf.errors import UserError
from freetf.experiments.report.paths import without_folders
from freetf.experiments.runner import BASELINE, Trials, refuse_keys, refuse_tuning_seed
from freetf.runs.ranking import Seeds, difference, estimate, rank, read_likelihood

# Small enough for a hundred runs in an hour on one core. Overrides may replace any of it.
DEFAULTS = """
model=free_tiny model.d_model=32 model.n_heads=2 model.d_ff=96 data.vocab_size=512 data.seq_len=32
train.steps=160 train.batch_size=16 optimizer.lr=0.02 train.particles=32 train.particle_tokens=8192
train.val_tokens=8192 train.val_every=1000000 train.checkpoint_every=1000000 train.sample_tokens=0 logger=none
""".split()  # noqa: SIM905
LONGER = 4  # times the steps, to see whether a gain lasts
METRICS = ("pf_nll", "nll", "pf_bits_per_byte", "latent_gain")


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

    @property
    def likelihoods(self) -> Seeds:
        return [run["windows"] for run in self.runs]


def run_study(
    out: Path,
    corpora: Sequence[str],
    seeds: Sequence[int],
    budgets: Sequence[float],
    overrides: Sequence[str],
) -> dict[str, Any]:
    """Trains whatever `out` lacks, and returns the results. A corpus is "stdlib" or a path."""
    refuse_tuning_seed(seeds)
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
        name: {"time_ratio": study.time_ratio([BASELINE]), "tuning": study.tuning} | summarise(plans[name])
        for name, study in studies.items()
    }
    settings = {"overrides": without_folders(overrides), "seeds": list(seeds)}
    return settings | {"corpora": results, "best_free_bits": _best_budget(list(plans.values()))}


def _best_budget(plans: Sequence[Sequence[Arm]]) -> float | None:
    """The budget that is clearly ahead of all others at the shorter length, on every corpus, if one is."""
    leaders = set()
    for plan in plans:
        arms = [arm for arm in plan if arm.budget is not None and not arm.long]
        ranks = rank([arm.likelihoods for arm in arms])
        leaders |= {arm.budget for arm, place in zip(arms, ranks, strict=True) if place == 1} or {None}
    return leaders.pop() if len(leaders) == 1 else None


def summarise(arms: Sequence[Arm]) -> dict[str, Any]:
    """Each model's means over seeds, and each latent model's `pf_nll` less the others' of its length."""

    def describe(arm: Arm) -> dict[str, Any]:
        means = {name: statistics.fmean(run[name] for run in arm.runs) for name in METRICS}
        errors = {"stderr": {name: estimate(arm.likelihoods, name)["stderr"] for name in ("pf_nll", "nll")}}
        return {"name": arm.name, "long": arm.long, "steps": arm.steps, "lr": arm.lr} | means | errors

    differences = [
        {"model": a.name, "minus": b.name, "long": a.long} | difference(a.likelihoods, b.likelihoods)
        for a, b in combinations(arms, 2)
        if a.budget is not None and a.long == b.long
    ]
    return {"models": list(map(describe, arms)), "differences": differences}


class CorpusStudy(Trials):
    """The runs on one corpus."""

    def __init__(self, out: Path, data: Sequence[str], overrides: Sequence[str]) -> None:
        refuse_keys(overrides, **dict.fromkeys(["data", "data.source", "data.path"], "use --corpus"))
        # Another preset brings its own sizes.
        chosen = any(override.startswith("model=") for override in overrides)
        defaults = [key for key in DEFAULTS if not (chosen and key.startswith("model."))]
        super().__init__(out, [*defaults, *data], overrides)
        if not (self.spec.model.latent_bits and self.spec.settings.train.particles):
            raise UserError("the study needs model.latent_bits and train.particles above 0.")
        self.prepare()

    def plan(self, budgets: Sequence[float]) -> list[Arm]:
        """Tunes the model and the baseline by one rule at each length, and returns what is to be compared."""
        model, short = self.spec.model, self.spec.settings.train.steps
        deeper = [BASELINE, f"model.n_layers={model.n_layers + 1}"]
        arms, ratio = [], self.time_ratio([BASELINE])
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

    def _tune(self, name: str, steps: int, overrides: list[str]) -> float:
        own = [*overrides, f"train.steps={steps}"]
        return self.tune(f"{name}-{steps}", own, lambda *run: self._train(*run)["pf_nll"])

    def _train(self, name: str, own: Sequence[str]) -> dict[str, Any]:
        summary, folder = self.train(name, own), self.out / name
        if summary.get("pf_nll") is None:
            raise UserError(f"{folder} has no pf_nll. Once the cause is gone, the same command resumes.")
        return summary | {"windows": read_likelihood(folder, summary["step"])}
