"""Runs in groups that differ only by seed, and what makes a comparison of them unfair."""

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from freetf.schedules import free_bits_at

# These change neither a run's result nor its speed.
_BOOKKEEPING = (
    "seed", "run_dir", "dry_run", "logger.", "data.cache_dir", "train.val_every", "train.checkpoint_every",
    "train.keep_checkpoints", "train.sample_tokens", "train.max_minutes", "train.stop_at",
)  # fmt: skip
# A baseline ignores these.
_LATENT = ("model.latent_", "model.free_bits", "train.final_free_bits", "optimizer.latent_")

MAX_NAMED = 4  # settings in a label; with more, a run's name says it better
COLUMNS = (
    "model", "seeds", "step", "nll", "nll - baseline", "bits_per_byte", "kl_bits", "latent_gain",
    "parameters", "tokens/s",
)  # fmt: skip


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


@dataclass(eq=False)
class Run:
    path: Path
    settings: dict[str, Any]  # by keys such as "model.free_bits"
    fingerprint: dict[str, str]
    parameters: int
    metrics: list[dict[str, Any]]
    variant: str | None = None  # its name in a sweep

    @property
    def name(self) -> str:
        return os.fsencode(self.path if self.path.name else self.path.resolve()).decode(errors="replace")

    @property
    def has_latent(self) -> bool:
        return bool(self.settings["model.latent_bits"])

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @cached_property
    def validation(self) -> dict[str, Any]:
        """The last validation's finite metrics under their bare names, with its step; empty before one."""
        record: dict[str, Any] = next((r for r in reversed(self.metrics) if "val/nll" in r), {})
        return {
            key.removeprefix("val/"): value
            for key, value in record.items()
            if (key == "step" or key.startswith("val/")) and is_number(value)
        }

    @property
    def kl_per_bit(self) -> list[float]:
        return [value for key, value in sorted(self.validation.items()) if key.startswith("kl_per_bit/")]

    @property
    def tokens_per_s(self) -> float | None:
        """The median over steps, which start-up and compilation do not move."""
        speeds = [speed for _, speed in self.curve("train/tokens_per_s")]
        return median(speeds) if speeds else None

    def curve(self, key: str) -> list[tuple[int, float]]:
        """The steps at which a metric is finite, with its values."""
        return [(record["step"], record[key]) for record in self.metrics if is_number(record.get(key))]

    def budget(self, step: int) -> float:
        """Kappa at a step, in bits per token."""
        first, final = self.settings["model.free_bits"], self.settings.get("train.final_free_bits")
        return free_bits_at(first, final, step, self.settings["train.steps"])


@dataclass
class Group:
    name: str
    settings: dict[str, Any]  # those that tell it from other groups
    runs: list[Run]

    @property
    def differences(self) -> str:
        return ", ".join(
            f"{key}={'null' if value is None else value}" for key, value in self.settings.items()
        )

    @property
    def label(self) -> str:
        if self.runs[0].variant or not self.settings:
            return self.name
        return f"{self.name}, {self.differences if len(self.settings) <= MAX_NAMED else self.lead.name}"

    @property
    def scored(self) -> list[Run]:
        """The runs that count: those with a finite `nll` at the furthest step that any has one."""
        finite = [run for run in self.runs if "nll" in run.validation]
        furthest = max((run.validation["step"] for run in finite), default=0)
        return [run for run in finite if run.validation["step"] == furthest]

    @property
    def lead(self) -> Run:
        """The run that stands for the group where seeds cannot be averaged."""
        return (self.scored or self.runs)[0]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    # A key that an older release did not store tells nothing apart.
    keys = [
        k for k in runs[0].settings if not k.startswith(_BOOKKEEPING) and all(k in r.settings for r in runs)
    ]

    def decisive(run: Run) -> dict[str, Any]:
        return {key: run.settings[key] for key in keys if run.has_latent or not key.startswith(_LATENT)}

    members: dict[str, list[Run]] = {}
    for run in runs:
        identity = repr((run.variant, decisive(run), sorted(run.fingerprint.items())))
        members.setdefault(identity, []).append(run)
    kinds = [decisive(alike[0]) for alike in members.values()]
    varying = {key for key in keys if len({repr(kind[key]) for kind in kinds if key in kind}) > 1}
    groups = [
        Group(
            alike[0].variant or ("Free Transformer" if alike[0].has_latent else "baseline"),
            {key: value for key, value in kind.items() if key in varying},
            sorted(alike, key=lambda run: run.settings["seed"]),
        )
        for kind, alike in zip(kinds, members.values(), strict=True)
    ]
    labels = Counter(group.label for group in groups)
    for group in groups:
        if labels[group.label] > 1:  # the same settings, on data that changed in between
            group.settings["run"] = group.runs[0].name
    return groups


def reference(groups: Sequence[Group]) -> Group | None:
    """The baseline that the others are measured against: the smallest."""
    baselines = [group for group in groups if group.scored and not group.lead.has_latent]
    return min(baselines, key=lambda group: group.lead.parameters, default=None)


def summarise(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """A row for each group. Metrics are means and sample standard deviations over seeds, or None.

    `ce` is left out on purpose: beside a baseline it would pass for a loss.
    """
    baseline = reference(groups)
    rows = []
    for group in groups:
        runs = group.scored
        row = {
            "label": group.label,
            "settings": group.settings,
            "runs": [run.name for run in runs],
            "seeds": [run.settings["seed"] for run in runs],
            "step": runs[0].validation["step"] if runs else None,
            "parameters": group.lead.parameters,
            "tokens_per_s": _spread([run.tokens_per_s for run in runs or group.runs]),
            "nll_minus_baseline": _spread(_gaps(group, baseline)),
        }
        for name in ("nll", "bits_per_byte", "kl_bits", "latent_gain"):
            row[name] = _spread([run.validation.get(name) for run in runs])
        rows.append(row)
    return rows


def _gaps(group: Group, baseline: Group | None) -> list[float]:
    """Seed by seed, since equal seeds saw equal batches; only where both were scored alike."""

    def terms(run: Run) -> tuple:
        return (
            run.settings["seed"],
            run.fingerprint,
            run.validation["step"],
            run.validation.get("scored_tokens"),
        )

    if baseline is None or baseline is group:
        return []
    return [
        run.validation["nll"] - other.validation["nll"]
        for run in group.scored
        for other in baseline.scored
        if terms(run) == terms(other)
    ]


def _spread(values: Sequence[float | None]) -> dict[str, Any] | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return {"mean": fmean(known), "std": stdev(known) if len(known) > 1 else None, "values": known}


def cells(row: dict[str, Any]) -> list[str]:
    """A row of `summarise` as text, under COLUMNS."""

    def cell(name: str, sign: str = "", digits: int = 4) -> str:
        if (value := row[name]) is None:
            return "-"
        spread = "" if value["std"] is None else f" ± {value['std']:.{digits}f}"
        return f"{value['mean']:{sign}.{digits}f}{spread}"

    return [
        row["label"],
        str(len(row["seeds"])),
        "-" if row["step"] is None else f"{row['step']:,}",
        cell("nll"),
        cell("nll_minus_baseline", "+"),
        cell("bits_per_byte"),
        cell("kl_bits", digits=3),
        cell("latent_gain", digits=3),
        f"{row['parameters']:,}",
        "-" if row["tokens_per_s"] is None else f"{row['tokens_per_s']['mean']:,.0f}",
    ]


def caveats(groups: Sequence[Group]) -> list[str]:
    """What a reader must know before trusting the table."""
    runs = [run for group in groups for run in group.runs]
    scored = [run for group in groups for run in group.scored]
    found = [
        _differing(runs, "data", _data, "Their metrics do not measure the same thing."),
        _differing(
            runs,
            "tokenizers",
            lambda run: run.fingerprint.get("tokenizer"),
            "Metrics per token cannot be compared; on the same text, bits_per_byte can.",
        ),
        _differing(
            scored,
            "validation tokens",
            lambda run: run.validation.get("scored_tokens"),
            "They were not scored on the same text.",
        ),
        _differing(scored, "steps", lambda run: run.validation["step"], "Some had more training."),
    ]
    for group in groups:
        found += [_state(run, run in group.scored) for run in group.runs]
        if len({run.settings["seed"] for run in group.scored}) < len(group.scored):
            found.append(f"Runs of {group.label} repeat a seed, so their spread is too small.")
    return [text for text in found if text]


def _data(run: Run) -> str:
    return repr(sorted(item for item in run.fingerprint.items() if item[0] != "tokenizer"))


def _differing(runs: Sequence[Run], what: str, value: Callable[[Run], Any], consequence: str) -> str | None:
    examples: dict[Any, str] = {}
    for run in runs:
        examples.setdefault(value(run), run.name)
    if len(examples) < 2:
        return None
    names = [f"{name} has {key:,}" if isinstance(key, int) else name for key, name in examples.items()]
    return f"The runs' {what} differ ({'; '.join(names)}). {consequence}"


def _state(run: Run, counted: bool) -> str | None:
    faults = []
    if run.step < (steps := run.settings["train.steps"]):
        faults.append(f"is unfinished, at step {run.step:,} of {steps:,}")
    if "nll" not in run.validation:
        faults.append(
            "ended on a validation that was not finite" if run.validation else "has no validation yet"
        )
    if not counted:
        faults.append("is left out of the table")
    return f"{run.name} {', and '.join(faults)}." if faults else None
