"""The report: one HTML page that needs no other file, and its plots."""

import base64
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from freetf.experiments.report.comparison import COLUMNS, Group, caveats, cells, reference, summarise
from freetf.experiments.report.plots import MARK, comparison_plots, group_plots
from freetf.storage import check_output, replacing

PAGE = "index.html"
SHADES = 8

_DESCRIPTIONS = {
    "nll": "nll over the steps of training",
    "ce": "ce and prior_ce over the steps of training",
    "kl": "the KL and its budget over the steps of training",
    "kl_per_bit": "the KL of each latent bit",
    "nll_curves": "each model's held-out nll over the steps of training",
    "nll_by_seed": "each model's last nll, seed by seed",
}
PLOT_NAMES = rf"([0-9]+_)?({'|'.join(_DESCRIPTIONS)})\.png"


@dataclass
class Texts:
    """What a run's model reads and writes."""

    step: int | None = None  # of the weights
    passages: list[list[tuple[str, float | None]]] = field(default_factory=list)  # text, and KL in bits
    prompt: str = ""
    samples: list[str] = field(default_factory=list)
    shared_samples: list[str] = field(default_factory=list)  # with one latent sequence
    notes: list[str] = field(default_factory=list)  # on what is missing, and why


def check_folder(out: Path) -> list[Path]:
    """Fails if a report there might replace a file of the user's. Returns an earlier report's files."""
    paths = [out / PAGE, *(path for path in out.glob("*.png") if re.fullmatch(PLOT_NAMES, path.name))]
    for path in paths:
        check_output(path, MARK.encode())
    return paths


def write_report(groups: Sequence[Group], texts: Sequence[Texts], out: Path) -> None:
    files = render(groups, texts)
    earlier = check_folder(out)
    for name, data in files.items():
        with replacing(out / name) as partial:
            partial.write_bytes(data)
    for path in earlier:
        if path.name not in files:  # it would pass for a plot of these runs
            path.unlink()


def render(groups: Sequence[Group], texts: Sequence[Texts]) -> dict[str, bytes]:
    """The report's files by name. `texts` are those of each group's lead."""
    files: dict[str, bytes] = {}

    def embed(plots: dict[str, bytes], prefix: str = "") -> list[dict[str, str]]:
        files.update({f"{prefix}{name}.png": data for name, data in plots.items()})
        return [
            {"alt": _DESCRIPTIONS[n], "data": base64.b64encode(data).decode()} for n, data in plots.items()
        ]

    several = len(groups) > 1
    sections = [
        {
            "group": group,
            "texts": text,
            "plots": embed(group_plots(group), f"{number}_" if several else ""),
            "shading": _shade(text),
        }
        for number, (group, text) in enumerate(zip(groups, texts, strict=True), 1)
    ]
    runs = [run for group in groups for run in group.runs]
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        mark=MARK,
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        caveats=caveats(groups),
        table=_table(groups),
        baseline=reference(groups),
        several_runs=len(runs) > 1,
        plots=embed(comparison_plots(groups)) if several else [],
        sections=sections,
        shades=SHADES,
    )
    return files | {PAGE: page.encode(errors="replace")}


def _table(groups: Sequence[Group]) -> list[tuple[str, ...]]:
    """The header and the rows, without the columns that hold nothing."""
    columns = zip(COLUMNS, *map(cells, summarise(groups)), strict=True)
    return list(zip(*(column for column in columns if set(column[1:]) != {"-"}), strict=True))


def _shade(texts: Texts) -> dict[str, Any]:
    """Each piece with its shade, on a linear scale from no KL to the passages' highest."""
    passages = [
        [(text, kl if kl is not None and math.isfinite(kl) else None) for text, kl in passage]
        for passage in texts.passages
    ]
    # The floor keeps the rounding noise of a dead latent from looking like a pattern.
    top = max([0.1, *(kl for passage in passages for _, kl in passage if kl is not None)])
    shaded = [[(text, kl, round(SHADES * (kl or 0) / top)) for text, kl in passage] for passage in passages]
    return {"top": top, "passages": shaded}
