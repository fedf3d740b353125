"""Runs in groups that differ only by seed, how the groups compare, and what makes that unfair."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

from freetf.experiments.report.runs import Run, without_folders
from freetf.runs.ranking import (
    RANK_NOTE,
    UNRANKED_NOTE,
    UNSCORED_NOTE,
    Likelihood,
    difference,
    estimate,
    rank,
    text_of,
    with_error,
)

MAX_NAMED = 4  # settings in a label; with more, a run's name says it better

Row = Mapping[str, Any]  # of `group_rows`


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


@dataclass(eq=False)
class Group:
    """The runs of one model, which differ only by seed."""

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
    def likelihoods(self) -> list[Likelihood]:
        """The particle filter's results, if it has scored one text for all runs that count; else none."""
        found = [run.likelihood or {} for run in self.scored]
        return found if all(found) and len(set(map(text_of, found))) == 1 else []

    @property
    def lead(self) -> Run:
        """The run that stands for the group where seeds cannot be averaged."""
        return (self.scored or self.runs)[0]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """The runs in groups, each with the settings in which it differs from the others."""
    # A key that an older release did not store tells nothing apart.
    shared = [key for key in runs[0].settings if all(key in run.settings for run in runs)]
    compared = {run: {key: run.compared[key] for key in shared if key in run.compared} for run in runs}
    members: dict[str, list[Run]] = {}
    for run in runs:
        members.setdefault(repr((run.variant, compared[run], sorted(run.fingerprint.items()))), []).append(
            run
        )
    varying = {key for key in shared if len({repr(own[key]) for own in compared.values() if key in own}) > 1}
    groups = [
        Group(
            alike[0].variant or ("Free Transformer" if alike[0].has_latent else "baseline"),
            without_folders({key: value for key, value in compared[alike[0]].items() if key in varying}),
            sorted(alike, key=lambda run: run.settings["seed"]),
        )
        for alike in members.values()
    ]
    labels = Counter(group.label for group in groups)
    for group in groups:
        if labels[group.label] > 1:  # the same settings, on data that changed in between
            group.settings["run"] = group.runs[0].name
    return groups


def group_rows(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """A row for each group. Metrics are means and sample standard deviations over seeds, or None.

    `ce` is left out on purpose: beside a baseline it would pass for a loss.
    """
    texts = {group: text_of(group.likelihoods[0]) for group in groups if group.likelihoods}
    numbers = {text: number for number, (text, _) in enumerate(Counter(texts.values()).most_common(), 1)}
    alike = [group for group, text in texts.items() if numbers[text] == 1]
    ranks = dict(zip(alike, rank([group.likelihoods for group in alike]), strict=True))
    other = _reference(alike) if any(ranks.values()) else None
    rows = []
    for group in groups:
        runs = group.scored
        row: dict[str, Any] = {
            "label": group.label,
            "settings": group.settings,
            "baseline": not group.lead.has_latent,
            "runs": [run.name for run in runs],
            "seeds": [run.settings["seed"] for run in runs],
            "step": runs[0].validation["step"] if runs else None,
            "parameters": group.lead.parameters,
            "tokens_per_s": _spread([run.metrics.tokens_per_s for run in runs or group.runs]),
            "rank": ranks.get(group),
            "bound": _bound(group, numbers[texts[group]]) if group in texts else None,
            "difference": None,
        }
        if other and group in ranks and group is not other:
            gap = difference(group.likelihoods, other.likelihoods)
            error = "windows and seeds" if min(len(runs), len(other.scored)) > 1 else "windows"
            row["difference"] = {"from": other.label, "error": error, "tightest": gap}
        for name in ("nll", "bits_per_byte", "kl_bits", "latent_gain", "reach", "code_bits"):
            row[name] = _spread([run.validation.get(name) for run in runs])
        rows.append(row)
    return rows


def _reference(groups: Sequence[Group]) -> Group:
    """The group that the others are measured against: the smallest baseline, or else the best."""
    if baselines := [group for group in groups if not group.lead.has_latent]:
        return min(baselines, key=lambda group: group.lead.parameters)
    return min(groups, key=lambda group: estimate(group.likelihoods)["mean"])


def _bound(group: Group, text: int) -> dict[str, Any]:
    """The group's `pf_nll`, and its `nll` on the same tokens."""
    found = group.likelihoods
    return {
        "name": "pf_nll" if group.lead.has_encoder else "exact",
        "text": text,
        "tokens": sum(sum(source["targets"]) for source in found[0]["sources"].values()),
        "nll": estimate(found, "nll"),
        "tightest": estimate(found),
    }


def _spread(values: Sequence[float | None]) -> dict[str, Any] | None:
    """The mean and the sample standard deviation of the values that are known."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return {"mean": fmean(known), "std": stdev(known) if len(known) > 1 else None, "values": known}


def caveats(groups: Sequence[Group]) -> list[str]:
    """What a reader must know before trusting the table."""
    runs = [run for group in groups for run in group.runs]
    scored = [run for group in groups for run in group.scored]
    data = {
        run: repr(sorted(item for item in run.fingerprint.items() if item[0] != "tokenizer")) for run in runs
    }
    tokenizers = {run: run.fingerprint.get("tokenizer") for run in runs}
    tokens = {run: run.validation.get("scored_tokens") for run in scored}
    found = [
        _differing("data", data, "They were not trained and validated on the same text."),
        _differing("tokenizers", tokenizers, "Their metrics per token cannot be compared."),
        _differing("validation tokens", tokens, "They were not scored on the same text."),
        _differing("steps", {run: run.validation["step"] for run in scored}, "Some had more training."),
    ]
    found += [
        f"{run.name} comes from a run that may have trained on its validation text."
        for run in scored
        if not run.held_out
    ]
    for group in groups:
        found += [_incomplete(run, run in group.scored) for run in group.runs]
        found += [f"{run.name}: {text}" for run in group.scored if (text := run.metrics.history.setback())]
        if len({run.settings["seed"] for run in group.scored}) < len(group.scored):
            found.append(f"Runs of {group.label} repeat a seed, so their spread is too small.")
    return [text for text in found if text]


def _differing(what: str, values: Mapping[Run, Any], consequence: str) -> str | None:
    """A caveat if the runs' values differ, which names one run for each value."""
    examples: dict[Any, str] = {}
    for run, value in values.items():
        examples.setdefault(value, run.name)
    if len(examples) < 2:
        return None
    names = [f"{name} has {key:,}" if isinstance(key, int) else name for key, name in examples.items()]
    return f"The runs' {what} differ ({'; '.join(names)}). {consequence}"


def _incomplete(run: Run, counted: bool) -> str | None:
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


def tables(rows: Sequence[Row]) -> list[Table]:
    return [_likelihood_table(ranked(rows)), _validation_table(rows)]


def ranked(rows: Sequence[Row]) -> list[Row]:
    """The rows, best first. Those without a rank follow, in their own order."""
    first = sorted((row for row in rows if row["rank"]), key=lambda row: row["bound"]["tightest"]["mean"])
    return first + [row for row in rows if not row["rank"]]


def _likelihood_table(rows: Sequence[Row]) -> Table:
    differences = [row["difference"] for row in rows if row["difference"]]
    several_texts = any(row["bound"]["text"] > 1 for row in rows if row["bound"])
    other = "baseline" if any(row["baseline"] for row in rows if row["rank"]) else "best"

    def cells(row: Row) -> dict[str, str | None]:
        bound, difference = row["bound"], row["difference"]
        return {
            "model": row["label"],
            "rank": row["rank"] and str(row["rank"]),
            "seeds": str(len(row["seeds"])),
            "text": str(bound["text"]) if bound and several_texts else None,
            "tokens": bound and f"{bound['tokens']:,}",
            "pf_nll": bound and with_error(bound["tightest"]),
            f"pf_nll - {other}": difference and with_error(difference["tightest"], "+.4f"),
        }

    notes = [
        "pf_nll is exact for a baseline and for modes, and the particle filter's upper bound with an encoder."
    ]
    if differences:
        notes += [RANK_NOTE, f"Differences are from “{differences[0]['from']}”, and are paired by window."]
        if all(difference["error"] == "windows and seeds" for difference in differences):
            notes.append("Their errors cover both the text and the seeds.")
        else:
            notes.append("Where a model has one seed, the error leaves out the luck of its training.")
    if several_texts:
        notes.append("Figures compare only between models with the same number under text.")
    if len(rows) > 1 and not all(row["rank"] for row in rows):
        notes.append(UNRANKED_NOTE)
    if not all(row["bound"] for row in rows):
        notes.append(UNSCORED_NOTE)
    return _table("Likelihood of held-out text, in nats per token", [cells(row) for row in rows], notes)


def _validation_table(rows: Sequence[Row]) -> Table:
    def cells(row: Row) -> dict[str, str | None]:
        return {
            "model": row["label"],
            "step": row["step"] and f"{row['step']:,}",
            **{name: _number(row[name], ".4f") for name in ("nll", "bits_per_byte")},
            **{name: _number(row[name], ".3f") for name in ("kl_bits", "latent_gain", "code_bits")},
            "reach": _number(row["reach"], ".1f"),
            "parameters": f"{row['parameters']:,}",
            "tokens/s": row["tokens_per_s"] and f"{row['tokens_per_s']['mean']:,.0f}",
        }

    notes = ["With an encoder, nll and bits_per_byte are loose upper bounds, so they rank no models."]
    if any(len(row["seeds"]) > 1 for row in rows):
        notes.append("Here ± is the standard deviation over seeds.")
    return _table("The last validation, size and speed", [cells(row) for row in rows], notes)


def _number(value: Mapping[str, Any] | None, style: str) -> str | None:
    return None if value is None else with_error({"mean": value["mean"], "stderr": value["std"]}, style)


def _table(title: str, rows: list[dict[str, str | None]], notes: list[str]) -> Table:
    """A table without the columns that hold nothing."""
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return Table(title, header, [[row[name] or "-" for name in header] for row in rows], notes)
