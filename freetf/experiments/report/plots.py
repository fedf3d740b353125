"""The page's plots, as PNG by name, and the look that all drawings share."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from freetf.experiments.report.comparison import Group, Row, ranked
from freetf.experiments.report.runs import Findings, Run
from freetf.runs.ranking import Estimate

MARK = "drawn by freetf"  # near the start of every file, so that ours can be told from the user's
INK, MUTED, FAINT = "#1f2933", "#616e7c", "#e9edf2"
BLUE, ORANGE, RED = "#2563c9", "#f08a12", "#d42a45"
COLOURS = (BLUE, ORANGE, "#17946b", "#8e4ec6", RED, "#0ea5c4", "#8a5a2b", MUTED)
WIDTH, HEIGHT = 5.0, 3.2  # inches; legible on a phone
SETTLED = 0.1  # share of a run after which its curves decide the axis
SMALL = 0.02  # nats; no axis spans less, so that noise does not pass for an effect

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
    """A line for each seed. A baseline has no plots of a latent, and a run with no step has nothing."""
    runs = [run for run in group.runs if run.step]
    if not runs:
        return {}
    plots = {"nll": _nll(runs)}
    if group.lead.has_latent:
        plots |= {"ce": _ce(runs), "kl": _kl(runs)}
        if group.lead.kl_per_bit:
            plots["kl_per_bit"] = _kl_per_bit(group.lead)
    if any(run.curve("train/lr") for run in runs):
        plots |= {"lr": _learning_rate(runs), "grad_norm": _gradient_norm(runs)}
    return plots


def reach_plots(group: Group, findings: Findings) -> dict[str, bytes]:
    plots = {"reach": _reach(findings.reach)} if findings.reach else {}
    if any(len(run.curve("val/reach")) > 1 for run in group.runs):
        plots["reach_by_step"] = _reach_by_step(group.runs)
    return plots


def bit_plots(findings: Findings) -> dict[str, bytes]:
    return {"bits": _bits(findings.bits)} if findings.bits else {}


def comparison_plots(rows: Sequence[Row]) -> dict[str, bytes]:
    """Of the models that have a rank, or of the only one. `rows` are those of `summarise`."""
    coloured = ranked([{**row, "colour": colour} for row, colour in zip(rows, cycle(COLOURS))])
    plots = {}
    if differing := [row for row in coloured if row["difference"]]:
        plots["differences"] = _differences(differing)
    if shown := [row for row in coloured if row["rank" if len(rows) > 1 else "bound"]]:
        plots["nll_by_seed"] = _nll_by_seed(shown)
    return plots


def diversity_plots(groups: Sequence[Group], findings: Sequence[Findings]) -> dict[str, bytes]:
    """Of the groups that have the first one's data and tokenizer."""
    scored = [each for each in zip(groups, findings, cycle(COLOURS)) if each[1].sample_scores]
    scored = [each for each in scored if each[0].lead.fingerprint == scored[0][0].lead.fingerprint]
    if not scored:
        return {}
    labels = [_wrap(group.label, 60) for group, _, _ in scored]
    with drawing(WIDTH, HEIGHT + 0.2 * sum(label.count("\n") + 1 for label in labels)) as figure:
        across = "diversity: share of distinct trigrams"
        axes = figure.add_subplot(title="Diversity against quality", xlabel=across, xlim=(0, 1.03))
        axes.set_ylabel("quality: share of trigrams\nin held-out text")
        axes.grid()
        for number, (label, (group, found, colour)) in enumerate(zip(labels, scored, strict=True)):
            points = [(scores.diversity, scores.quality) for scores in found.sample_scores]
            _line(axes, points, label, color=colour, **_HELD_OUT)
            for (x, y), scores in zip(points, found.sample_scores, strict=True):
                _error_line(axes, x, y, scores.stderr, colour)
            if group.lead.has_latent:
                axes.scatter(*points[0], s=130, marker="*", color=colour, zorder=3)
            for scores, point in zip(found.sample_scores, points, strict=True) if number == 0 else ():
                look: dict[str, Any] = {
                    "xytext": (5, 5),
                    "textcoords": "offset points",
                    "size": 8,
                    "color": colour,
                }
                axes.annotate(f"{scores.temperature:g}", point, **look)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
        return {"diversity": _finish(figure, axes, columns=1)}


def _nll(runs: Sequence[Run]) -> bytes:
    with drawing(WIDTH, HEIGHT) as figure:
        axes = _axes(figure, "nll, an upper bound" if runs[0].has_latent else "nll", "nats per token")
        for run in runs:
            _line(axes, run.curve("train/nll"), "training", **_TRAINING)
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


def _learning_rate(runs: Sequence[Run]) -> bytes:
    with drawing(WIDTH, HEIGHT) as figure:
        axes = _axes(figure, "Learning rate", "")
        _line(axes, max(runs, key=lambda run: run.step).curve("train/lr"), "", color=BLUE)
        axes.set_ylim(bottom=0)
        return png(figure)


def _gradient_norm(runs: Sequence[Run]) -> bytes:
    with drawing(WIDTH, HEIGHT) as figure:
        axes = _axes(figure, "Gradient norm", "before clipping")
        for run in runs:
            curve = run.history.curves["train/grad_norm"]
            if curve.peaks != curve.means:  # a mean would hide a spike
                _line(
                    axes, curve.peaks, "highest of a stretch of steps", color=ORANGE, alpha=0.6, linewidth=0.8
                )
            _line(axes, curve.means, "mean", color=BLUE, alpha=0.8, linewidth=1)
        norms = [norm for line in axes.lines for norm in np.asarray(line.get_ydata())]
        if norms and max(norms) > 20 * np.median(norms) > 0:  # one spike would flatten all the rest
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        else:
            axes.set_ylim(bottom=0)
        return _finish(figure, axes)


def _reach(reach: Any) -> bytes:
    with drawing(WIDTH, HEIGHT) as figure:
        axes = _axes(figure, "Reach of one latent", "rise in cross-entropy, nats", "tokens later")
        _bars(axes, range(1, len(reach.rise) + 1), reach.rise, reach.stderr)
        axes.set_xticks([1, *range(4, len(reach.rise) + 1, 4)])
        return png(figure)


def _reach_by_step(runs: Sequence[Run]) -> bytes:
    with drawing(WIDTH, HEIGHT) as figure:
        axes = _axes(figure, "Reach at each validation", "mean distance, tokens")
        for run in runs:
            _line(axes, run.curve("val/reach"), "", color=BLUE, **_HELD_OUT)
        axes.set_ylim(0, max(4, axes.get_ylim()[1]))
        return png(figure)


def _bits(bits: Sequence[Any]) -> bytes:
    with drawing(WIDTH, HEIGHT) as figure:
        axes = _axes(figure, "Each bit's gain and KL", "nats per token", "latent bit")
        _bars(axes, range(len(bits)), [bit.gain for bit in bits], [bit.stderr for bit in bits], label="gain")
        axes.plot([bit.kl_bits * math.log(2) for bit in bits], "D", markersize=4, color=ORANGE, label="KL")
        figure.legend(loc="outside lower left", ncols=2)
        return png(figure)


def _bars(axes: Axes, places: range, values: list[Any], errors: list[Any], label: str = "") -> None:
    heights, spans = ([math.nan if x is None else x for x in series] for series in (values, errors))
    look = {"elinewidth": 0.8, "ecolor": INK}
    axes.bar(places, heights, yerr=[2 * span for span in spans], color=BLUE, error_kw=look, label=label)
    axes.axhline(0, color=MUTED, linewidth=0.8)
    axes.set_xlim(places[0] - 0.6, places[-1] + 0.6)
    low, high = axes.get_ylim()
    axes.set_ylim(low, max(high, SMALL))


def _differences(rows: Sequence[Row]) -> bytes:
    """Around zero, on an axis that holds each error bar whole: a gap within its error looks it."""
    unit = _wrap(f"nats per token more than {rows[0]['difference']['from']}", 60)
    with _intervals(rows, "Differences, ± 2 standard errors", unit) as (figure, axes):
        for place, row in enumerate(rows):
            _interval(axes, -place, row, row["difference"]["tightest"])
        half = max(SMALL / 2, *map(abs, axes.get_xlim()))
        axes.set_xlim(-half, half)
        axes.axvline(0, color=MUTED, linewidth=0.8, zorder=0)
        return png(figure)


def _nll_by_seed(rows: Sequence[Row]) -> bytes:
    unit = "nats per token; lower is better\nbars: ± 2 standard errors, unpaired"
    with _intervals(rows, "Likelihood: each seed, and their mean", unit) as (figure, axes):
        for place, row in enumerate(rows):
            _interval(axes, -place, row, row["bound"]["tightest"])
        low, high = axes.get_xlim()
        margin = max(0, SMALL - (high - low)) / 2
        axes.set_xlim(low - margin, high + margin)
        return png(figure)


@contextmanager
def _intervals(rows: Sequence[Row], title: str, unit: str) -> Iterator[tuple[Figure, Axes]]:
    """Axes with a labelled band for each model, at the heights 0, -1, ..."""
    labels = [_wrap(row["label"], 60) for row in rows]
    lines = max(label.count("\n") + 1 for label in labels)
    with drawing(WIDTH, max(2.0, 1.1 + len(rows) * (0.5 + 0.2 * lines))) as figure:
        axes = figure.add_subplot(title=title, xlabel=unit, yticks=[], ylim=(0.55 - len(rows), 0.6))
        for place, label in enumerate(labels):
            look: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "size": 9, "va": "top"}
            axes.text(0, 0.52 - place, label, bbox={"color": "white", "pad": 0}, **look)
            axes.axhline(0.6 - place, color=FAINT, linewidth=1)
        axes.spines["left"].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(6))
        yield figure, axes


def _interval(axes: Axes, height: float, row: Row, found: Estimate) -> None:
    """A model's estimate with its error, and a tick for each seed."""
    y, colour = height - 0.15, row["colour"]
    look = {"color": colour, "marker": "o", "linewidth": 1.2, "capsize": 2}
    axes.errorbar(found["mean"], y, xerr=2 * (found["stderr"] or 0), **look)
    axes.scatter(found["values"], [y] * len(found["values"]), s=25, marker="|", color=colour, alpha=0.6)
    axes.text(
        1.01, y, row["bound"]["name"], transform=axes.get_yaxis_transform(), size=8, color=MUTED, va="center"
    )


def _axes(figure: Figure, title: str, unit: str, across: str = "step") -> Axes:
    axes = figure.add_subplot(title=title, xlabel=across, ylabel=unit)
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    return axes


def _line(axes: Axes, points: Sequence[tuple[float, float]], label: str, **look: Any) -> None:
    if points:
        axes.plot(*zip(*points, strict=True), label=label, **look)


def _error_line(axes: Axes, x: float, y: float, error: float | None, colour: str) -> None:
    if error:
        axes.vlines(x, y - 2 * error, y + 2 * error, color=colour, alpha=0.35, linewidth=1)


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
