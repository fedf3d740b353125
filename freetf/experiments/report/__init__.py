"""The report: one HTML page that needs no other file, and its plots."""

import base64
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from freetf.experiments.report.comparison import Group, caveats, group_rows, tables
from freetf.experiments.report.plots import MARK, comparison_plots, diversity_plots, group_plots
from freetf.experiments.report.runs import Findings, without_folders
from freetf.io import check_output, replacing

PAGE = "index.html"
SHADES = 8
_VISIBLE = str.maketrans({"\n": "↵", "\r": "␍", "\t": "→", " ": "·"})

_DESCRIPTIONS = {
    "nll": "nll over the steps of training",
    "ce": "ce and prior_ce over the steps of training",
    "kl": "the KL and its budget over the steps of training",
    "code_bits": "the bits that the codes hold over the steps of training",
    "kl_per_bit": "the KL of each latent bit",
    "lr": "the learning rate over the steps of training",
    "grad_norm": "the gradient's norm over the steps of training",
    "reach": "the rise in cross-entropy at each distance from a redrawn latent",
    "reach_by_step": "the latent's reach over the steps of training",
    "bits": "the gain and the KL of each latent bit",
    "diversity": "the diversity of samples against their quality, over temperatures",
    "differences": "each model's difference in pf_nll, with its error",
    "nll_by_seed": "each model's pf_nll, seed by seed",
}
# A folder may also hold an earlier release's nll_curves.png.
PLOT_NAMES = rf"([0-9]+_)?({'|'.join(_DESCRIPTIONS)}|nll_curves)\.png"


def check_folder(out: Path) -> list[Path]:
    """Fails if a report there might replace a file of the user's. Returns an earlier report's files."""
    paths = [out / PAGE, *(path for path in out.glob("*.png") if re.fullmatch(PLOT_NAMES, path.name))]
    for path in paths:
        check_output(path, MARK.encode())
    return paths


def write_report(groups: Sequence[Group], findings: Sequence[Findings], out: Path) -> None:
    """Replaces the report in `out`, and leaves every other file."""
    files = render(groups, findings)
    earlier = check_folder(out)
    for name, data in files.items():
        with replacing(out / name) as partial:
            partial.write_bytes(data)
    for path in earlier:
        if path.name not in files:  # it would pass for a plot of these runs
            path.unlink()


def render(groups: Sequence[Group], findings: Sequence[Findings]) -> dict[str, bytes]:
    """The report's files by name. `findings` are those of each group's lead."""
    files: dict[str, bytes] = {}

    def embed(drawn: dict[str, bytes], prefix: str = "") -> list[dict[str, str]]:
        files.update({f"{prefix}{name}.png": data for name, data in drawn.items()})
        return [
            {"alt": _DESCRIPTIONS[n], "data": base64.b64encode(data).decode()} for n, data in drawn.items()
        ]

    sections = []
    for number, (group, found) in enumerate(zip(groups, findings, strict=True), 1):
        prefix = f"{number}_" if len(groups) > 1 else ""
        section = {"group": group, "found": found, "settings": without_folders(group.lead.settings)}
        section |= {part: embed(drawn, prefix) for part, drawn in group_plots(group, found).items()}
        sections.append(section | {"shading": _shade(found.passages)})
    rows = group_rows(groups)
    runs = [run for group in groups for run in group.runs]
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["visible"] = lambda text: text.translate(_VISIBLE)
    page = environment.get_template("page.html").render(
        mark=MARK,
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        caveats=caveats(groups),
        tables=tables(rows),
        plots=embed(comparison_plots(rows)),
        diversity_plots=embed(diversity_plots(groups, findings)),
        sections=sections,
        shades=SHADES,
    )
    return files | {PAGE: page.encode(errors="replace")}


def _shade(passages: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Each piece with its shade, from -SHADES to SHADES. One token in twenty lies beyond the scale."""
    sizes = sorted(abs(gain) for passage in passages for _, gain, _ in passage if gain is not None)
    # The floor keeps the rounding noise of a dead latent from looking like a pattern.
    top = max([0.1, *sizes[: math.ceil(0.95 * len(sizes))]])
    shaded = [
        [(text, gain, kl, round(SHADES * max(-1, min(1, (gain or 0) / top)))) for text, gain, kl in passage]
        for passage in passages
    ]
    return {"top": top, "passages": shaded}
