"""Means over the windows of likelihood.json, and differences between models that scored the same ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Likelihood = Mapping[str, Any]  # what a run's likelihood.json holds


def window_mean(likelihood: Likelihood, name: str) -> float:
    """`nll` or `pf_nll` in nats per token; NaN if a window's sum is not finite."""
    sources = likelihood["sources"].values()
    return sum(s["weight"] * float(np.array(s[name], float).sum()) / sum(s["targets"]) for s in sources)


def paired_difference(pairs: Sequence[tuple[Likelihood, Likelihood]], name: str = "pf_nll") -> dict[str, Any]:
    """The first model's metric less the second's, from one pair of runs for each seed, all on one text.

    Returns each seed's difference as `values`, their `mean`, and its `stderr`, or None for a single window
    and seed. Seeds and windows are both samples, and every seed meets every window, so the variance is that
    of a two-way random-effects model: more seeds do not average away the luck of the text.
    """
    seeds = len(pairs)
    values, text_variance, known = np.zeros(seeds), 0.0, seeds > 1
    for source, own in pairs[0][0]["sources"].items():
        targets = np.array(own["targets"], float)
        sums = np.array([[run["sources"][source][name] for run in pair] for pair in pairs], float)
        shares = own["weight"] * (sums[:, 0] - sums[:, 1]) / targets.sum()  # (seeds, windows)
        values += shares.sum(1)
        if (windows := len(targets)) > 1:
            residuals = shares - shares.sum(1, keepdims=True) * targets / targets.sum()
            # What varies with both seed and window is in the variance between seeds already.
            counted = residuals.var(0, ddof=1).sum() / seeds if seeds > 1 else 0
            text_variance += max(0, np.square(residuals.mean(0)).sum() - counted) * windows / (windows - 1)
            known = True
    error = math.sqrt(text_variance + (values.var(ddof=1) / seeds if seeds > 1 else 0))
    return {"mean": float(values.mean()), "stderr": error if known else None, "values": values.tolist()}
