"""The picture of a planning benchmark: a bar for each model and measure, with a dot for each seed."""

from collections.abc import Mapping
from typing import Any

from freetf.experiments.planning import LATENT, TEXT
from freetf.experiments.report.plots import BLUE, INK, MUTED, drawing, png

_LIKELIHOODS = ("nll", "pf_nll")


def draw_benchmark(results: Mapping[str, Any]) -> bytes:
    """For what `run_benchmark` returns."""
    text = results["task"] == TEXT
    left_out = () if text else ("latent_gain", "valid")  # no share; one that counts repeats
    units = ("Nats a token", "Nats") if text else ("Nats a sequence", "Share")
    bars = [
        (model["name"], name, found)
        for model in results["models"]
        for name, found in model["measures"].items()
        if name not in left_out
    ]
    panels = {
        f"{units[0]} (lower is better)": [bar for bar in bars if bar[1] in _LIKELIHOODS],
        units[1]: [bar for bar in bars if bar[1] not in _LIKELIHOODS],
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
