"""The page's plots, as PNG by name, and the look that all drawings share."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from statistics import fmean
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from freetf.experiments.report.comparison import Group, Run

Curve = list[tuple[int, float]]

MARK = "drawn by freetf"  # near the start of every file, so that ours can be told from the user's
INK, MUTED, FAINT = "#1f2933", "#616e7c", "#e9edf2"
BLUE, ORANGE, RED = "#2563c9", "#f08a12", "#d42a45"
COLOURS = (BLUE, ORANGE, "#17946b", "#8e4ec6", RED, "#0ea5c4", "#8a5a2b", MUTED)
WIDTH, HEIGHT = 5.0, 3.2  # inches; legible on a phone
MAX_POINTS = 150
SETTLED = 0.1  # share of a run after which its curves decide the axis

_TRAINING = {"color": BLUE, "alpha": 0.3, "linewidth": 1}
_HELD_OUT = {"linewidth": 1.5, "marker": "o", "markersize": 3}
_STYLE = {
    "text.parse_math": False,  # a $ in a run's name is a $
    "font.size": 10,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": FAINT,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


@contextmanager
def drawing(width: float, height: float, constrained: bool = True) -> Iterator[Figure]:
    """A figure of this size in inches, whatever the user's matplotlibrc says. Call `png` inside."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page gives such names as text too
        yield Figure(figsize=(width, height), layout="constrained" if constrained else None)


def png(figure: Figure, dpi: int = 160) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": MARK})
    return buffer.getvalue()


def group_plots(group: Group) -> dict[str, bytes]:
    """A line for each seed. A baseline has only `nll`, and a run with no step has nothing."""
    runs = [run for run in group.runs if run.metrics]
    if not runs:
        return {}
    plots = {"nll": _nll(runs)}
    if group.lead.has_latent:
        plots |= {"ce": _ce(runs), "kl": _kl(runs)}
        if group.lead.kl_per_bit:
            plots["kl_per_bit"] = _kl_per_bit(group.lead)
    return plots


def comparison_plots(groups: Sequence[Group]) -> dict[str, bytes]:
    coloured = [(group, colour) for group, colour in zip(groups, cycle(COLOURS)) if group.scored]
    return {"nll_curves": _nll_curves(coloured), "nll_by_seed": _nll_by_seed(coloured)} if coloured else {}


def _nll(runs: Sequence[Run]) -> bytes:
    with drawing(WIDTH, HEIGHT) as figure:
        axes = _axes(figure, "nll, an upper bound" if runs[0].has_latent else "nll", "nats per token")
        for run in runs:
            kl = dict(run.curve("train/kl_bits"))
            bound = [(step, ce + kl[step] * math.log(2)) for step, ce in run.curve("train/ce") if step in kl]
            _line(axes, bound, "training", **_TRAINING)
            _line(axes, run.curve("val/nll"), "held out", color=BLUE, **_HELD_OUT)
        _skip_start(axes)
        return _finish(figure, axes)


def _ce(runs: Sequence[Run]) -> bytes:
    with drawing(WIDTH, HEIGHT) as figure:
        axes = _axes(figure, "ce, which is no likelihood", "nats per token")
        for run in runs:
            _line(axes, run.curve("train/ce"), "training", **_TRAINING)
            _line(axes, run.curve("val/ce"), "held out", color=BLUE, **_HELD_OUT)
            _line(axes, run.curve("val/prior_ce"), "held out, prior_ce", color=ORANGE, **_HELD_OUT)
        _skip_start(axes)
        return _finish(figure, axes)


def _kl(runs: Sequence[Run]) -> bytes:
    with drawing(WIDTH, HEIGHT) as figure:
        axes = _axes(figure, "KL against its budget", "bits per token")
        for run in runs:
            _line(axes, run.curve("train/kl_bits"), "training", **_TRAINING)
            _line(axes, run.curve("val/kl_bits"), "held out", color=BLUE, **_HELD_OUT)
        budget = [(step, runs[0].budget(step)) for step in (0, max(run.step for run in runs))]
        _line(axes, budget, "budget κ", color=INK, linestyle="--", linewidth=1)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        return _finish(figure, axes)


def _kl_per_bit(run: Run) -> bytes:
    """Of one run, since the bits of different seeds have nothing to do with each other."""
    with drawing(WIDTH, HEIGHT) as figure:
        axes = _axes(figure, f"KL per bit, seed {run.settings['seed']}", "bits per position", "latent bit")
        axes.bar(range(len(run.kl_per_bit)), run.kl_per_bit, color=BLUE)
        axes.set_xlim(-0.6, len(run.kl_per_bit) - 0.4)
        return png(figure)


def _nll_curves(groups: Sequence[tuple[Group, str]]) -> bytes:
    labels = [_wrap(group.label, 60) for group, _ in groups]
    with drawing(WIDTH, HEIGHT + 0.2 * sum(label.count("\n") + 1 for label in labels)) as figure:
        axes = _axes(figure, "Held-out nll", "nats per token")
        for label, (group, colour) in zip(labels, groups, strict=True):
            for run in group.runs:
                _line(axes, run.curve("val/nll"), label, color=colour, alpha=0.8, **_HELD_OUT)
        _skip_start(axes)
        return _finish(figure, axes, columns=1)


def _nll_by_seed(groups: Sequence[tuple[Group, str]]) -> bytes:
    labels = [_wrap(group.label, 60) for group, _ in groups]
    lines = max(label.count("\n") + 1 for label in labels)
    with drawing(WIDTH, max(HEIGHT, 0.9 + len(groups) * (0.35 + 0.2 * lines))) as figure:
        axes = _axes(figure, "Last nll: each seed, and their mean", "", "nats per token; lower is better")
        for row, (label, (group, colour)) in enumerate(zip(labels, groups, strict=True)):
            values = [run.validation["nll"] for run in group.scored]
            axes.plot(values, [-row] * len(values), "o", color=colour, alpha=0.7)
            axes.plot([fmean(values)], [-row], "|", color=INK, markersize=14)
            axes.text(0, 0.2 - row, label, transform=axes.get_yaxis_transform(), fontsize=9, color=MUTED)
        axes.set(yticks=range(1 - len(groups), 1), yticklabels=[], ylim=(0.6 - len(groups), 0.8))
        axes.tick_params(left=False)
        axes.spines["left"].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        return png(figure)


def _axes(figure: Figure, title: str, unit: str, across: str = "step") -> Axes:
    axes = figure.add_subplot(title=title, xlabel=across, ylabel=unit)
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    return axes


def _line(axes: Axes, curve: Curve, label: str, **look: Any) -> None:
    """A long curve is averaged over stretches of steps."""
    if curve:
        size = math.ceil(len(curve) / MAX_POINTS)
        parts = [curve[start : start + size] for start in range(0, len(curve), size)]
        steps, values = ([fmean(point[i] for point in part) for part in parts] for i in (0, 1))
        axes.plot(steps, values, label=label, **look)


def _skip_start(axes: Axes) -> None:
    """The first steps' loss is so high that it would flatten all the rest."""
    curves: list[Any] = [line.get_xydata() for line in axes.lines]
    settled = [value for curve in curves for step, value in curve if step >= SETTLED * curve[-1][0]]
    low = min((value for curve in curves for _, value in curve), default=0)
    if span := max(settled, default=0) - low:
        axes.set_ylim(low - 0.05 * span, low + 1.1 * span)


def _finish(figure: Figure, axes: Axes, columns: int = 3) -> bytes:
    if lines := {str(line.get_label()): line for line in axes.lines}:
        figure.legend(list(lines.values()), list(lines), loc="outside lower left", ncols=columns)
    return png(figure)


def _wrap(label: str, width: int) -> str:
    return textwrap.fill(label, width, max_lines=3, placeholder=" …")
