"""Does a latent hold a plan? A model beside its controls, on a synthetic task or on text."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from freetf.data.planning import PREFIX
from freetf.data.synthetic import TASKS
from freetf.errors import UserError
from freetf.experiments.planning_measures import Measures, measure_task, measure_text
from freetf.experiments.report.paths import without_folders
from freetf.experiments.trials import BASELINE, Trials, refuse_tuning_seed

LATENT, PLAIN, PREFIXED = "latent", "baseline", "baseline-prefix"
TEXT = "text"  # the task of any data that is not synthetic


@dataclass
class Arm:
    """One model, with a run for each seed."""

    name: str
    task: str
    steps: int
    lr: float
    overrides: list[str]


def run_benchmark(out: Path, seeds: Sequence[int], overrides: Sequence[str]) -> dict[str, Any]:
    """Trains whatever `out` lacks, and returns each model's measures. `overrides` choose the task."""
    refuse_tuning_seed(seeds)
    trials = Trials(out, ["logger=none"], overrides)
    data, train = trials.spec.settings.data, trials.spec.settings.train
    task = data.task if data.source == "synthetic" else TEXT
    if task.endswith("_prefix"):
        raise UserError(f"{task} is a control, which is trained anyway: choose the task without a prefix.")
    if not trials.spec.model.latent_bits:
        raise UserError("the baseline is trained anyway: leave out model.latent_bits=0.")
    if task == TEXT and not train.particles:
        raise UserError("on text, models are compared by pf_nll: set train.particles above 0.")
    corpus = trials.prepare()
    arms = list(_arms(trials, task))
    found: dict[str, list[Measures]] = defaultdict(list)
    for seed in seeds:  # seed by seed, so that a benchmark that is cut short holds one of fewer seeds
        for arm in arms:
            name, rate = f"{arm.name}-seed{seed}", f"optimizer.lr={arm.lr}"
            summary = trials.train(name, [*arm.overrides, f"train.steps={arm.steps}", rate, f"seed={seed}"])
            found[arm.name].append(
                measure_text(out / name, corpus, summary)
                if task == TEXT
                else measure_task(out / name, arm.task, summary)
            )
    models = [
        {"name": arm.name, "steps": arm.steps, "lr": arm.lr, "measures": summarise(found[arm.name])}
        for arm in arms
    ]
    settings = {"task": task, "overrides": without_folders(overrides), "seeds": list(seeds)}
    return settings | {"tuning": trials.tuning, "models": models}


def _arms(trials: Trials, task: str) -> Iterator[Arm]:
    """The model as it is set. Its baseline has one more block, the same time, and a tuned rate."""
    settings = trials.spec.settings
    deeper = [BASELINE, f"model.n_layers={trials.spec.model.n_layers + 1}"]
    yield Arm(LATENT, task, settings.train.steps, settings.optimizer.lr, [])
    if task == "paper":  # it asks only what the latent holds
        return
    steps = max(1, round(trials.time_ratio(deeper) * settings.train.steps))
    lr = trials.tune(PLAIN, [*deeper, f"train.steps={steps}"], lambda *run: trials.train(*run)["nll"])
    yield Arm(PLAIN, task, steps, lr, deeper)
    if (prefixed := f"{task}_prefix") in TASKS:
        length = f"data.seq_len={settings.data.seq_len + PREFIX}"
        yield Arm(PREFIXED, prefixed, steps, lr, [*deeper, f"data.task={prefixed}", length])


def summarise(runs: Sequence[Measures]) -> dict[str, dict[str, Any]]:
    """Each measure's mean and standard error over seeds, at the temperature that is best for the model.

    Validity goes by the distinct valid samples, since one valid sample could be repeated for ever.
    """
    means, summary = {key: fmean(run[key] for run in runs) for key in runs[0]}, {}
    for name in dict.fromkeys(name for name, _ in runs[0]):
        judge = "distinct_valid" if name == "valid" else name
        best = max((key for key in means if key[0] == judge), key=means.__getitem__)[1]
        values = [run[name, best] for run in runs]
        error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        summary[name] = {"mean": fmean(values), "stderr": error, "temperature": best, "seeds": values}
    return summary
