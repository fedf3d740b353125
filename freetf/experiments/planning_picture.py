"""The picture of a planning benchmark: a bar for each model and measure, with a dot for each seed."""

from collections.abc import Mapping
from typing import Any

from freetf.experiments.planning import LATENT
from freetf.experiments.report.plots import BLUE, INK, MUTED, drawing, png

_LIKELIHOODS = ("nll", "pf_nll")
_LEFT_OUT = ("latent_gain", "valid")  # neither a likelihood nor a share; all but `distinct_valid`


def draw_benchmark(results: Mapping[str, Any]) -> bytes:
    """For what `run_benchmark` returns."""
    bars = [
        (model["name"], name, found)
        for model in results["models"]
        for name, found in model["measures"].items()
        if name not in _LEFT_OUT
    ]
    panels = {
        "Nats a sequence (lower is better)": [bar for bar in bars if bar[1] in _LIKELIHOODS],
        "Share": [bar for bar in bars if bar[1] not in _LIKELIHOODS],
    }
    with drawing(7, 1.3 + 0.32 * len(bars)) as figure:
        figure.suptitle(f"{results['task']}: means of {len(results['seeds'])} seeds, and each seed", size=11)
        grid = figure.subplots(2, height_ratios=[len(panel) for panel in panels.values()])
        for axes, (unit, panel) in zip(grid, panels.items(), strict=True):
            for place, (model, _, found) in enumerate(panel):
                axes.barh(place, found["mean"], color=BLUE if model == LATENT else MUTED, alpha=0.8)
                axes.plot(found["seeds"], [place] * len(found["seeds"]), ".", color=INK, markersize=4)
                axes.annotate(
                    f"{found['mean']:.2f}", (max(found["seeds"]), place), (6, -3), textcoords="offset points"
                )
            axes.set_yticks(range(len(panel)), [f"{model}: {name}" for model, name, _ in panel])
            axes.invert_yaxis()
            axes.set(xlabel=unit, xlim=(0, 1.1 if unit == "Share" else None))
        return png(figure)
