"""The page's plots, as PNG by name, and the look that all drawings share."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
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


def group_plots(group: Group, findings: Findings) -> dict[str, dict[str, bytes]]:
    """A group's plots, by the part of the page that shows them. A curve has a line for each seed."""
    runs = [run for run in group.runs if run.step]
    curves, reach, bits = {}, {}, {}
    if runs:
        curves["nll"] = _plot(_nll, runs)
    if runs and group.lead.has_encoder:
        curves |= {"ce": _plot(_ce, runs), "kl": _plot(_kl, runs)}
    if any(run.curve("val/code_bits") for run in runs):
        curves["code_bits"] = _plot(_code_bits, runs)
    if group.lead.kl_per_bit:
        curves["kl_per_bit"] = _plot(_kl_per_bit, group.lead)
    if any(run.curve("train/lr") for run in runs):
        curves |= {"lr": _plot(_learning_rate, runs), "grad_norm": _plot(_gradient_norm, runs)}
    if findings.reach:
        reach["reach"] = _plot(_reach, findings.reach)
    if any(len(run.curve("val/reach")) > 1 for run in runs):
        reach["reach_by_step"] = _plot(_reach_by_step, runs)
    if findings.bits:
        bits["bits"] = _plot(_bits, findings.bits)
    return {"plots": curves, "reach_plots": reach, "bit_plots": bits}


def comparison_plots(rows: Sequence[Row]) -> dict[str, bytes]:
    """The plots of the models that have a rank, or of the only one. `rows` are those of `group_rows`."""
    coloured = ranked([{**row, "colour": colour} for row, colour in zip(rows, cycle(COLOURS))])
    plots = {}
    if differing := [row for row in coloured if row["difference"]]:
        plots["differences"] = _plot_in_bands(_differences, differing)
    if shown := [row for row in coloured if row["rank" if len(rows) > 1 else "bound"]]:
        plots["nll_by_seed"] = _plot_in_bands(_nll_by_seed, shown)
    return plots


def diversity_plots(groups: Sequence[Group], findings: Sequence[Findings]) -> dict[str, bytes]:
    """One plot of the groups that have the first one's data and tokenizer, if any has sample scores."""
    scored = [each for each in zip(groups, findings, cycle(COLOURS)) if each[1].sample_scores]
    scored = [each for each in scored if each[0].lead.fingerprint == scored[0][0].lead.fingerprint]
    legend_lines = sum(_wrap(group.label).count("\n") + 1 for group, _, _ in scored)
    return {"diversity": _plot(_diversity, scored, HEIGHT + 0.2 * legend_lines, columns=1)} if scored else {}


def _plot(draw: Callable[[Axes, Any], None], data: Any, height: float = HEIGHT, columns: int = 3) -> bytes:
    """The PNG of what `draw` makes of the data, with a legend in `columns` if it labels anything."""
    with drawing(WIDTH, height) as figure:
        draw(axes := figure.add_subplot(), data)
        handles, labels = axes.get_legend_handles_labels()
        if legend := dict(zip(labels, handles, strict=True)):  # seeds repeat their labels
            figure.legend(list(legend.values()), list(legend), loc="outside lower left", ncols=columns)
        return png(figure)


def _nll(axes: Axes, runs: Sequence[Run]) -> None:
    _label(axes, "nll, an upper bound" if runs[0].has_encoder else "nll", "nats per token")
    _training_and_held_out(axes, runs, "nll")
    _skip_start(axes)


def _ce(axes: Axes, runs: Sequence[Run]) -> None:
    _label(axes, "ce, which is no likelihood", "nats per token")
    _training_and_held_out(axes, runs, "ce")
    for run in runs:
        _line(axes, run.curve("val/prior_ce"), "held out, prior_ce", color=ORANGE, **_HELD_OUT)
    _skip_start(axes)


def _kl(axes: Axes, runs: Sequence[Run]) -> None:
    _label(axes, "KL against its budget", "bits per token")
    _training_and_held_out(axes, runs, "kl_bits")
    budget = [(step, runs[0].budget(step)) for step in (0, max(run.step for run in runs))]
    _line(axes, budget, "budget κ", color=INK, linestyle="--", linewidth=1)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)


def _code_bits(axes: Axes, runs: Sequence[Run]) -> None:
    _label(axes, "What the codes hold", "bits per held-out example")
    for run in runs:
        _line(axes, run.curve("val/code_bits"), "", color=BLUE, **_HELD_OUT)
    axes.set_ylim(0, 1.05 * runs[0].settings["model.latent_bits"])


def _kl_per_bit(axes: Axes, run: Run) -> None:
    """Draws one run, since the bits of different seeds have nothing to do with each other."""
    _label(axes, f"KL per bit, seed {run.settings['seed']}", "bits per position", "latent bit")
    axes.bar(range(len(run.kl_per_bit)), run.kl_per_bit, color=BLUE)
    axes.set_xlim(-0.6, len(run.kl_per_bit) - 0.4)


def _learning_rate(axes: Axes, runs: Sequence[Run]) -> None:
    _label(axes, "Learning rate", "")
    _line(axes, max(runs, key=lambda run: run.step).curve("train/lr"), "", color=BLUE)
    axes.set_ylim(bottom=0)


def _gradient_norm(axes: Axes, runs: Sequence[Run]) -> None:
    _label(axes, "Gradient norm", "before clipping")
    for curve in (run.metrics.curves["train/grad_norm"] for run in runs):
        if curve.peaks != curve.means:  # a mean would hide a spike
            _line(axes, curve.peaks, "highest of a stretch of steps", color=ORANGE, alpha=0.6, linewidth=0.8)
        _line(axes, curve.means, "mean", color=BLUE, alpha=0.8, linewidth=1)
    norms = [norm for line in axes.lines for norm in np.asarray(line.get_ydata())]
    if norms and max(norms) > 20 * np.median(norms) > 0:  # one spike would flatten all the rest
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set_ylim(bottom=0)


def _reach(axes: Axes, reach: Any) -> None:
    _label(axes, "Reach of one latent", "rise in cross-entropy, nats", "tokens later")
    _bars(axes, range(1, len(reach.rise) + 1), reach.rise, reach.stderr)
    axes.set_xticks([1, *range(4, len(reach.rise) + 1, 4)])


def _reach_by_step(axes: Axes, runs: Sequence[Run]) -> None:
    _label(axes, "Reach at each validation", "mean distance, tokens")
    for run in runs:
        _line(axes, run.curve("val/reach"), "", color=BLUE, **_HELD_OUT)
    axes.set_ylim(0, max(4, axes.get_ylim()[1]))


def _bits(axes: Axes, bits: Sequence[Any]) -> None:
    _label(axes, "Each bit's gain and KL", "nats per token", "latent bit")
    # The KL first, as the bars fix the axis around what is there.
    axes.plot([bit.kl_bits * math.log(2) for bit in bits], "D", markersize=4, color=ORANGE, label="KL")
    _bars(axes, range(len(bits)), [bit.gain for bit in bits], [bit.stderr for bit in bits], label="gain")


def _diversity(axes: Axes, scored: Sequence[tuple[Group, Findings, str]]) -> None:
    axes.set(
        title="Diversity against quality", xlabel="diversity: share of distinct trigrams", xlim=(0, 1.03)
    )
    axes.set_ylabel("quality: share of trigrams\nin held-out text")
    axes.grid()
    for group, found, colour in scored:
        points = [(scores.diversity, scores.quality) for scores in found.sample_scores]
        _line(axes, points, _wrap(group.label), color=colour, **_HELD_OUT)
        if group.lead.has_latent:
            axes.scatter(*points[0], s=130, marker="*", color=colour, zorder=3)
        for (x, y), scores in zip(points, found.sample_scores, strict=True):
            if error := scores.stderr:
                axes.vlines(x, y - 2 * error, y + 2 * error, color=colour, alpha=0.35, linewidth=1)
            if group is scored[0][0]:
                text = f"{scores.temperature:g}"
                axes.annotate(text, (x, y), (5, 5), textcoords="offset points", size=8, color=colour)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.08)


def _plot_in_bands(draw: Callable[[Axes, Sequence[Row]], None], rows: Sequence[Row]) -> bytes:
    """As `_plot`, on axes with a labelled band for each model, at the heights 0, -1, ..."""
    labels = [_wrap(row["label"]) for row in rows]
    lines = max(label.count("\n") + 1 for label in labels)
    with drawing(WIDTH, max(2.0, 1.1 + len(rows) * (0.5 + 0.2 * lines))) as figure:
        axes = figure.add_subplot(yticks=[], ylim=(0.55 - len(rows), 0.6))
        for place, label in enumerate(labels):
            look: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "size": 9, "va": "top"}
            axes.text(0, 0.52 - place, label, bbox={"color": "white", "pad": 0}, **look)
            axes.axhline(0.6 - place, color=FAINT, linewidth=1)
        axes.spines["left"].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(6))
        draw(axes, rows)
        return png(figure)


def _differences(axes: Axes, rows: Sequence[Row]) -> None:
    """The axis is centred on zero and holds each error bar whole, so a gap within its error looks small."""
    unit = _wrap(f"nats per token more than {rows[0]['difference']['from']}")
    axes.set(title="Differences, ± 2 standard errors", xlabel=unit)
    for place, row in enumerate(rows):
        _interval(axes, -place, row, row["difference"]["tightest"])
    half = max(SMALL / 2, *map(abs, axes.get_xlim()))
    axes.set_xlim(-half, half)
    axes.axvline(0, color=MUTED, linewidth=0.8, zorder=0)


def _nll_by_seed(axes: Axes, rows: Sequence[Row]) -> None:
    unit = "nats per token; lower is better\nbars: ± 2 standard errors, unpaired"
    axes.set(title="Likelihood: each seed, and their mean", xlabel=unit)
    for place, row in enumerate(rows):
        _interval(axes, -place, row, row["bound"]["tightest"])
    low, high = axes.get_xlim()
    margin = max(0, SMALL - (high - low)) / 2
    axes.set_xlim(low - margin, high + margin)


def _interval(axes: Axes, height: float, row: Row, found: Estimate) -> None:
    """A model's estimate with its error, and a tick for each seed."""
    y, colour = height - 0.15, row["colour"]
    look = {"color": colour, "marker": "o", "linewidth": 1.2, "capsize": 2}
    axes.errorbar(found["mean"], y, xerr=2 * (found["stderr"] or 0), **look)
    axes.scatter(found["values"], [y] * len(found["values"]), s=25, marker="|", color=colour, alpha=0.6)
    axes.text(
        1.01, y, row["bound"]["name"], transform=axes.get_yaxis_transform(), size=8, color=MUTED, va="center"
    )


def _bars(axes: Axes, places: range, values: list[Any], errors: list[Any], label: str = "") -> None:
    heights, spans = ([math.nan if x is None else x for x in series] for series in (values, errors))
    look = {"elinewidth": 0.8, "ecolor": INK}
    axes.bar(places, heights, yerr=[2 * span for span in spans], color=BLUE, error_kw=look, label=label)
    axes.axhline(0, color=MUTED, linewidth=0.8)
    axes.set_xlim(places[0] - 0.6, places[-1] + 0.6)
    low, high = axes.get_ylim()
    axes.set_ylim(low, max(high, SMALL))


def _label(axes: Axes, title: str, unit: str, across: str = "step") -> None:
    axes.set(title=title, xlabel=across, ylabel=unit)
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _training_and_held_out(axes: Axes, runs: Sequence[Run], metric: str) -> None:
    for run in runs:
        _line(axes, run.curve(f"train/{metric}"), "training", color=BLUE, alpha=0.3, linewidth=1)
        _line(axes, run.curve(f"val/{metric}"), "held out", color=BLUE, **_HELD_OUT)


def _line(axes: Axes, points: Sequence[tuple[float, float]], label: str, **look: Any) -> None:
    if points:
        axes.plot(*zip(*points, strict=True), label=label, **look)


def _skip_start(axes: Axes) -> None:
    """Leaves the first steps' loss off the axis, as it is so high that it would flatten all the rest."""
    curves: list[Any] = [line.get_xydata() for line in axes.lines]
    settled = [value for curve in curves for step, value in curve if step >= SETTLED * curve[-1][0]]
    low = min((value for curve in curves for _, value in curve), default=0)
    if span := max(settled, default=0) - low:
        axes.set_ylim(low - 0.05 * span, low + 1.1 * span)


def _wrap(label: str) -> str:
    return textwrap.fill(label, 60, max_lines=3, placeholder=" …")
