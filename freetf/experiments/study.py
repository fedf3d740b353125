"""The latent against its baselines on text: as the models are set (`compare`), or tuned (`study`)."""

import logging
import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from freetf.config.compose import chooses
from freetf.errors import UserError
from freetf.experiments.controls import best_rate, controlled_experiment, deeper_baseline, time_ratio, tune
from freetf.experiments.report.runs import Run, without_folders
from freetf.experiments.run_reader import read_run
from freetf.experiments.runner import BASELINE, Experiment, Trial, refuse_keys
from freetf.runs.ranking import Seeds, difference, estimate, rank

log = logging.getLogger(__name__)

# Small enough for a hundred runs in about an hour on one core. Overrides may replace any of it.
DEFAULTS = """
model=free_tiny model.d_model=32 model.n_heads=2 model.d_ff=96 data.vocab_size=512 data.seq_len=32
train.steps=160 train.batch_size=16 optimizer.lr=0.02 train.particles=32 train.particle_tokens=8192
train.val_tokens=8192 train.val_every=1000000 train.checkpoint_every=1000000 train.sample_tokens=0 logger=none
""".split()  # noqa: SIM905
LONGER = 4  # times the steps, to see whether a gain lasts
BUDGETS = (0.125, 2)  # that are tried besides the model's own
METRICS = ("pf_nll", "nll", "pf_bits_per_byte", "latent_gain")


def run_comparison(
    out: Path,
    overrides: Sequence[str],
    seeds: Sequence[int],
    jobs: int,
    added: Sequence[tuple[str, list[str]]],
) -> list[Run]:
    """Trains the model in both free-bits scopes, its baselines and the `added` arms. Returns their runs.

    Modes have no free bits, and no encoder for which a baseline would need a further block.
    """
    refuse_keys(overrides, {"seed": "use --seeds", "model.free_bits_scope": "it trains both scopes"})
    experiment = Experiment(out, overrides, jobs)
    if not experiment.base.spec.model.latent_bits:
        raise UserError("the model has no latent to compare: set model.latent_bits above 0.")
    arms = {f"free-{scope}": [f"model.free_bits_scope={scope}"] for scope in ("token", "sequence")}
    arms["baseline"] = [BASELINE]
    if experiment.base.spec.model.has_modes:
        arms = {"modes": [], "baseline": [BASELINE]}
    elif experiment.base.spec.settings.init_from is None:
        arms["baseline-deeper"] = deeper_baseline(experiment)
    else:
        log.warning("baseline-deeper is left out: init_from has no weights for a further block.")
    for name, own in added:
        if name in arms:
            raise UserError(f"there already is a variant {name}: choose another name.")
        refuse_keys(own, {"seed": "use --seeds"})
        arms[name] = own
    trained = experiment.train_seeds(arms, seeds)
    return [read_run(trial.folder, name) for name, trials in trained.items() for trial in trials]


def run_study(
    out: Path,
    overrides: Sequence[str],
    seeds: Sequence[int],
    jobs: int,
    corpora: Sequence[str],
    budgets: Sequence[float] | None,
) -> dict[str, Any]:
    """Trains whatever `out` lacks, and returns what study.json holds. A corpus is "stdlib" or a path."""
    refuse_keys(overrides, dict.fromkeys(["data", "data.source", "data.path"], "use --corpus"))
    names = [re.sub(r"[^\w-]", "_", Path(corpus).absolute().stem) or "files" for corpus in corpora]
    if len(set(names)) < len(names):
        raise UserError(
            f"the corpora would share a folder, as they are named {', '.join(names)}: rename one."
        )
    own_sizes = chooses(overrides, "model")
    defaults = [word for word in DEFAULTS if not (own_sizes and word.startswith("model."))]
    experiments = {}
    for name, corpus in zip(names, corpora, strict=True):
        data = ["data=stdlib"] if corpus == "stdlib" else ["data=files", f"data.path={corpus}"]
        unfiltered = [word for word in defaults if not word.startswith("train.particle")]  # as modes need
        experiments[name] = controlled_experiment(out / name, [*unfiltered, *data], overrides, seeds, jobs)
        if experiments[name].base.spec.model.has_encoder:
            experiments[name] = controlled_experiment(out / name, [*defaults, *data], overrides, seeds, jobs)
        base = experiments[name].base
        if not (base.spec.model.latent_bits and base.spec.settings.train.particles):
            raise UserError("the study needs model.latent_bits and train.particles above 0.")
        if base.spec.model.has_modes and budgets:
            raise UserError("modes have no KL budget: leave out --budget.")
        base.prepare()
    results = {name: _study_corpus(own, seeds, budgets or BUDGETS) for name, own in experiments.items()}
    leaders = {result["best_free_bits"] for result in results.values()}
    return {
        "overrides": without_folders(overrides),
        "seeds": list(seeds),
        "corpora": results,
        "best_free_bits": leaders.pop() if len(leaders) == 1 else None,
    }


def _study_corpus(experiment: Experiment, seeds: Sequence[int], budgets: Sequence[float]) -> dict[str, Any]:
    """At each length: tunes the model and the baseline by one rule, trains the arms, and compares them."""
    spec, ratio = experiment.base.spec, time_ratio(experiment, [BASELINE])
    result: dict[str, Any] = {"time_ratio": ratio, "tuning": {}, "models": [], "differences": []}
    result["best_free_bits"], kind = None, "modes" if spec.model.has_modes else "free"

    def tuned(name: str, own: list[str], steps: int) -> list[str]:
        scores = tune(experiment, name, [*own, f"train.steps={steps}"], "pf_nll")
        result["tuning"][name] = scores
        return [*own, f"train.steps={steps}", f"optimizer.lr={best_rate(scores)}"]

    for long in (False, True):
        steps = spec.settings.train.steps * (LONGER if long else 1)
        same_time = max(1, round(ratio * steps))
        free, baseline = tuned(f"{kind}-{steps}", [], steps), tuned(f"baseline-{steps}", [BASELINE], steps)
        # With no budget the latent stays empty, which tells its gain from that of the aimed attention.
        tried = sorted({spec.model.free_bits, *([0] if long else budgets)}, reverse=True)
        arms = {f"free-{budget:g}-{steps}": [*free, f"model.free_bits={budget}"] for budget in tried}
        if spec.model.has_modes:
            arms = {f"modes-{steps}": free}
        if not long:
            arms[f"baseline-{steps}"] = baseline
        if spec.model.has_encoder:
            arms[f"baseline-deeper-{steps}"] = [*baseline, *deeper_baseline(experiment)]
        arms[f"baseline-same-time-{same_time}"] = [*baseline, f"train.steps={same_time}"]
        runs = {name.rpartition("-")[0]: own for name, own in experiment.train_seeds(arms, seeds).items()}
        result["models"] += [{"name": name, "long": long} | _means(own) for name, own in runs.items()]
        scores = {name: _likelihoods(own) for name, own in runs.items()}
        result["differences"] += [
            {"model": model, "minus": other, "long": long} | difference(scores[model], scores[other])
            for model, other in combinations(scores, 2)
            if model.startswith(kind)
        ]
        if spec.model.has_encoder and not long:
            result["best_free_bits"] = best_budget({budget: scores[f"free-{budget:g}"] for budget in tried})
    return result


def best_budget(likelihoods: Mapping[float, Seeds]) -> float | None:
    """The KL budget that is clearly ahead of all others, if one is."""
    ranks = rank(list(likelihoods.values()))
    return list(likelihoods)[ranks.index(1)] if ranks.count(1) == 1 else None


def _means(trials: Sequence[Trial]) -> dict[str, Any]:
    """An arm's length and rate, and its metrics' means over the seeds."""
    settings, summaries = trials[0].spec.settings, [trial.summary("pf_nll") for trial in trials]
    means = {name: fmean(summary[name] for summary in summaries) for name in METRICS}
    errors = {name: estimate(_likelihoods(trials), name)["stderr"] for name in ("pf_nll", "nll")}
    return {"steps": settings.train.steps, "lr": settings.optimizer.lr, **means, "stderr": errors}


def _likelihoods(trials: Sequence[Trial]) -> Seeds:
    return [trial.likelihood or {} for trial in trials]
