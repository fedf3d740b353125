"""The paper's synthetic experiment: its runs, their measures, and its picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Rectangle

from freetf.data.synthetic import LENGTH
from freetf.errors import UserError
from freetf.experiments.report.plots import BLUE, FAINT, INK, MUTED, ORANGE, RED, drawing, png
from freetf.experiments.run_reader import read_run
from freetf.experiments.runner import BASELINE, Experiment, refuse_keys
from freetf.inference.probes import run_starts, synthetic_agreement, task_entropy
from freetf.weights.loading import load_for_sampling

BUDGETS = {"kappa-1_64": 1 / 64, "kappa-1_8": 1 / 8, "kappa-1": 1, "kappa-8": 8}  # by the run's folder
# For 1/8 bit. Aimed attention finds the noise first; unaimed, the encoder settles on the run's position.
UNAIMED = ["model.free_bits_scope=sequence", "model.latent_focus=0", "train.steps=1800"]

# Lengths are pixels of a picture that is shown WIDTH wide.
WIDTH, MARGIN, GAP, WIDE_GAP = 900, 16, 16, 34
PANEL = (WIDTH - 2 * MARGIN - GAP - WIDE_GAP - 6) / 3
LEFTS = (MARGIN, MARGIN + PANEL + GAP, MARGIN + 2 * PANEL + GAP + WIDE_GAP)
LINE, HEADER, FOOTER = 8, 62, 30
ABOVE, BELOW = 28, 30  # a row's panels

LEGEND = ((BLUE, "the prompt's letter"), (ORANGE, "noise, !"), (FAINT, "blank, _"), (INK, "anything else"))


def run_synthetic(out: Path, overrides: Sequence[str], seeds: Sequence[int], jobs: int) -> dict[str, Any]:
    """Trains whatever `out` lacks, and returns what synthetic.json holds. With no `seeds`, `seed` counts."""
    refuse_keys(overrides, {"model.free_bits": "it varies the budget itself"})
    experiment = Experiment(out, ["experiment=synthetic", *overrides], jobs)
    if experiment.base.spec.settings.data.source != "synthetic":
        raise UserError("this command measures the synthetic task: for other data, use `freetf compare`.")
    if not experiment.base.spec.model.latent_bits:
        raise UserError("the baseline is trained anyway: leave out model.latent_bits=0.")
    if experiment.base.spec.model.has_modes:
        raise UserError("these tasks measure the encoder's latent: for modes, use `freetf compare`.")
    arms = {"baseline": [BASELINE]} | {name: [f"model.free_bits={bits}"] for name, bits in BUDGETS.items()}
    arms["kappa-1_8"][:0] = [*UNAIMED, *overrides]  # the user's overrides win
    if seeds:
        refuse_keys(overrides, {"seed": "use --seeds"})
        trials = [trial for own in experiment.train_seeds(arms, seeds).values() for trial in own]
    else:
        trials = experiment.train(arms)
    return {"entropy_per_sequence": task_entropy(), "runs": [_measure(trial.folder) for trial in trials]}


def _measure(folder: Path) -> dict[str, Any]:
    run = read_run(folder)
    if "nll" not in run.validation:
        raise UserError(f"the metrics of {folder} hold no validation: remove the folder to train it again.")
    kappa = run.budget(run.step) if run.has_latent else None
    return {
        "name": folder.name,
        "seed": run.settings["seed"],
        "title": _title(kappa, run.settings["model.free_bits_scope"]),
        "free_bits": kappa,
        "step": run.step,
        "nll_per_sequence": run.validation["nll"] * LENGTH,
        "ce_per_sequence": run.validation["ce"] * LENGTH,
        "kl_bits": run.validation["kl_bits"],
    } | synthetic_agreement(*load_for_sampling(folder))


def _title(kappa: float | None, scope: str) -> str:
    if kappa is None:
        return "no latent"
    amount = f"1/{1 / kappa:g}" if 0 < kappa < 1 and (1 / kappa).is_integer() else f"{kappa:g}"
    return f"κ = {amount} {'bits' if kappa > 1 else 'bit'}{' (mean)' if scope == 'sequence' else ''}"


def draw_picture(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """A PNG of samples that share their latents beside samples that do not, for runs of `run_synthetic`."""
    row_height = ABOVE + LINE * len(rows[0]["samples"]["same"][0]) + BELOW
    height = HEADER + row_height * len(rows) + FOOTER
    with drawing(WIDTH / 100, height / 100, constrained=False) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height, 0))
        axes.axis("off")
        _heading(axes, LEFTS[0], "Same latents", "a line is a sample; each block shares one latent sequence")
        _heading(axes, LEFTS[2], "Different latents", "each sample has its own")
        for number, row in enumerate(rows):
            _row(axes, row, HEADER + number * row_height, row_height)
        _legend(axes, height - 16)
        return png(figure, dpi=200)


def _heading(axes: Axes, x: float, title: str, meaning: str) -> None:
    axes.text(x, 30, title, size=13, weight="bold")
    axes.text(x, 50, meaning, size=9.5, color=MUTED)


def _row(axes: Axes, row: Mapping[str, Any], top: float, height: float) -> None:
    axes.plot([MARGIN, WIDTH - MARGIN], [top, top], color="#cbd2d9", linewidth=0.6)
    axes.text(MARGIN, top + 20, row["title"], size=10.5, weight="bold")
    facts = (
        f"nll {row['nll_per_sequence']:.1f} nats a sequence  ·  KL {row['kl_bits']:.2f} bits a token  ·  "
        f"{_share(row['well_formed'])} well-formed"
    )
    axes.text(WIDTH - MARGIN, top + 20, facts, size=9.5, color=MUTED, ha="right")
    groups = [*row["samples"]["same"][:2], row["samples"]["different"][0]]
    for left, group in zip(LEFTS, groups, strict=True):
        _panel(axes, group, left, top + ABOVE)
    for left, kind in ((LEFTS[0], "same"), (LEFTS[2], "different")):
        agreement = (
            f"agreement: position {_share(row[f'{kind}_position'])}, noise {_share(row[f'{kind}_noise'])}"
        )
        axes.text(left, top + height - BELOW + 17, agreement, size=9.5)


def _panel(axes: Axes, samples: Sequence[str], left: float, top: float) -> None:
    boxes, colours = [], []
    for line, text in enumerate(samples):
        letter, body, y = text[0], text[2:], top + line * LINE
        width = PANEL / len(body)
        for place, char in enumerate(body):
            x = left + place * width
            boxes.append([(x, y), (x + width, y), (x + width, y + LINE - 1.5), (x, y + LINE - 1.5)])
            colours.append({letter: BLUE, "!": ORANGE, "_": FAINT}.get(char, INK))
        if not run_starts(text):
            _cross(axes, left + PANEL + 5.5, y + (LINE - 1.5) / 2)
    axes.add_collection(PolyCollection(boxes, facecolors=colours, linewidths=0, antialiaseds=False))


def _legend(axes: Axes, y: float) -> None:
    x = MARGIN
    for colour, meaning in LEGEND:
        axes.add_patch(Rectangle((x, y - 9), 10, 10, color=colour, linewidth=0))
        axes.text(x + 16, y, meaning, size=9.5, color=MUTED)
        x += 46 + int(6.4 * len(meaning))
    _cross(axes, x + 5, y - 4)
    axes.text(x + 16, y, "not well-formed", size=9.5, color=MUTED)


def _cross(axes: Axes, x: float, y: float) -> None:
    axes.plot([x], [y], "x", color=RED, markersize=3, markeredgewidth=0.9)


def _share(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.0%}"
