"""The one way in which models are compared: by `pf_nll` on the same windows, with its standard error.

`nll` is exact for a baseline and loose for a model with a latent, so nothing is ranked by it.
Importing this does not load torch.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from freetf.errors import UserError
from freetf.io import NewerFormatError, read_json

LIKELIHOOD, FORMAT_VERSION = "likelihood.json", 1
SUMS = ("targets", "bytes", "nll", "pf_nll")
FEWEST_WINDOWS = 8  # with fewer, a standard error is itself too uncertain to rank by
CLEAR = 2  # standard errors by which a model must trail another to rank below it

RANK_NOTE = (
    "The rank goes by pf_nll on the same held-out text; lower is better, and ± is one standard error. "
    f"Models within {CLEAR} standard errors of their paired difference share a rank."
)
UNRANKED_NOTE = f"A rank needs a pf_nll on at least {FEWEST_WINDOWS} windows that another model shares."
UNSCORED_NOTE = (
    "A run gets its pf_nll when it finishes, unless train.particles is 0 or it is sharded; "
    "`freetf train resume=RUN train.particles=16` adds or renews it."
)

Likelihood = Mapping[str, Any]  # what a run's likelihood.json holds
Seeds = Sequence[Likelihood]  # those of one model on one text, in the order of their seeds
Estimate = dict[str, Any]  # `mean`, its `stderr` or None, and each seed's `values`


def read_likelihood(run_dir: Path, step: int) -> dict[str, Any] | None:
    """What likelihood.json holds; None if it is missing, damaged, not finite, or of another step."""
    try:
        stored = read_json(run_dir / LIKELIHOOD, FORMAT_VERSION)
    except NewerFormatError:
        raise
    except UserError:
        return None
    with suppress(KeyError, TypeError, AttributeError, ValueError, ZeroDivisionError):
        lengths = [{len(sums[name]) for name in SUMS} for sums in stored["sources"].values()]
        whole = lengths and all(len(each) == 1 for each in lengths) and text_of(stored)
        if stored["step"] == step and whole and math.isfinite(estimate([stored])["mean"]):
            return stored
    return None


def text_of(likelihood: Likelihood) -> tuple:
    """A key that is equal for two runs only if their figures measure the same thing."""
    return str(likelihood["text"]), *(round(own["weight"], 9) for own in likelihood["sources"].values())


def rank(models: Sequence[Seeds]) -> list[int | None]:
    """The ranks of models that share a text. None for all if there is one model, or too little text."""
    ranks: list[int | None] = [None] * len(models)
    if len(models) < 2 or sum(len(s["targets"]) for s in models[0][0]["sources"].values()) < FEWEST_WINDOWS:
        return ranks
    order = sorted(range(len(models)), key=lambda index: estimate(models[index])["mean"])
    leader = 0  # the place of the first model of the present rank
    for place, index in enumerate(order):
        gap = difference(models[index], models[order[leader]])
        if gap["mean"] > CLEAR * (math.inf if gap["stderr"] is None else gap["stderr"]):
            leader = place
        ranks[index] = leader + 1
    return ranks


def estimate(model: Seeds, name: str = "pf_nll") -> Estimate:
    """A model's `pf_nll` or `nll` in nats per token."""
    return _pooled(model[0], _sums(model, name))


def difference(model: Seeds, other: Seeds) -> Estimate:
    """The model's `pf_nll` less the other's, paired by window, and by seed if both have as many."""
    pairs = list(zip(_sums(model, "pf_nll"), _sums(other, "pf_nll"), strict=True))
    if len(model) == len(other):
        return _pooled(model[0], [ours - theirs for ours, theirs in pairs])
    found = _pooled(model[0], [(ours.mean(0) - theirs.mean(0))[None] for ours, theirs in pairs])
    if found["stderr"] is not None:
        seeds = sum(_variance_of_mean(estimate(each)["values"]) for each in (model, other))
        found["stderr"] = math.sqrt(found["stderr"] ** 2 + seeds)
    return found


def with_error(found: Estimate, style: str = ".4f") -> str:
    """The text "mean ± stderr"."""
    error = "" if found["stderr"] is None else f" ± {found['stderr']:{style.lstrip('+')}}"
    return f"{found['mean']:{style}}{error}"


def _sums(model: Seeds, name: str) -> list[np.ndarray]:
    """For each source, the sums (seeds, windows)."""
    by_seed = [[source[name] for source in run["sources"].values()] for run in model]
    return [np.array(own, float) for own in zip(*by_seed, strict=True)]


def _pooled(text: Likelihood, sums: Sequence[np.ndarray]) -> Estimate:
    """The mean per token of each source's sums (seeds, windows), with the sources weighted.

    Seeds and windows are both samples, and every seed meets every window, so the variance is that of a
    two-way random-effects model: more seeds do not average away the luck of the text.
    """
    seeds = len(sums[0])
    values, text_variance, known = np.zeros(seeds), 0.0, False
    for source, own in zip(text["sources"].values(), sums, strict=True):
        targets = np.array(source["targets"], float)
        shares = source["weight"] / sum(source["targets"]) * own
        values += shares.sum(1)
        if (windows := len(targets)) > 1:
            residuals = shares - shares.sum(1, keepdims=True) * targets / targets.sum()
            # What varies with both seed and window is in the variance between seeds already.
            counted = residuals.var(0, ddof=1).sum() / seeds if seeds > 1 else 0
            text_variance += max(0, np.square(residuals.mean(0)).sum() - counted) * windows / (windows - 1)
            known = True
    error = math.sqrt(text_variance + _variance_of_mean(values.tolist()))
    return {"mean": float(values.mean()), "stderr": error if known else None, "values": values.tolist()}


def _variance_of_mean(values: Sequence[float]) -> float:
    return float(np.var(values, ddof=1)) / len(values) if len(values) > 1 else 0.0
