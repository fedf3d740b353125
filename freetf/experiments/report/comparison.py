"""Runs in groups that differ only by seed, how the groups compare, and what makes that unfair."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from freetf.experiments.report.paired import Likelihood, paired_difference, window_mean
from freetf.experiments.report.runs import Run

# These change neither a run's result nor its speed.
_BOOKKEEPING = (
    "seed", "run_dir", "dry_run", "logger.", "data.cache_dir", "train.val_every", "train.checkpoint_every",
    "train.keep_checkpoints", "train.sample_tokens", "train.max_minutes", "train.stop_at",
    "train.particle", "train.milestone_every", "train.norms_every", "trainer.profiler",
)  # fmt: skip
# A baseline ignores these.
_LATENT = (
    "model.latent_", "model.free_bits", "train.final_free_bits", "optimizer.latent_",
    "model.kl_floor", "train.final_kl_floor", "train.latent_delay", "model.encoder_layers",
)  # fmt: skip

MAX_NAMED = 4  # settings in a label; with more, a run's name says it better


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
    baseline, (ranked_by, order) = reference(groups), _ranking(groups)
    other = baseline or next(iter(order), None)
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
            "tokens_per_s": _spread([run.history.tokens_per_s for run in runs or group.runs]),
            "nll_minus_baseline": _spread(_gaps(_pairs(group, baseline))),
            "rank": order.index(group) + 1 if group in order else None,
            "ranked_by": ranked_by,
            "bound": _bound(runs),
            "difference": _difference(group, other),
        }
        for name in ("nll", "bits_per_byte", "kl_bits", "latent_gain", "reach"):
            row[name] = _spread([run.validation.get(name) for run in runs])
        rows.append(row)
    return rows


def filtered(runs: Iterable[Run]) -> list[Likelihood]:
    """The particle filter's results, if it has scored one text for all these runs; otherwise none."""
    found = [run.likelihood or {} for run in runs]
    return found if all(found) and len({each["text"] for each in found}) == 1 else []


def _ranking(groups: Sequence[Group]) -> tuple[str | None, list[Group]]:
    """The tightest metric that compares all runs, and the groups, best first; none if the data differ."""
    runs = [run for group in groups for run in group.scored]
    if len(set(map(_data, runs))) != 1:
        return None, []
    same_tokens = len({run.fingerprint.get("tokenizer") for run in runs}) == 1
    name = "pf_nll" if filtered(runs) else "nll" if same_tokens else "bits_per_byte"
    # One run without the filter's result must not put all the others back on their loose bound.
    baseline = reference(groups)
    gaps = {id(g): _difference(g, baseline) or {} for g in groups if g.scored and g is not baseline}
    if name == "nll" and all(gaps.values()) and any(gap["tightest"] for gap in gaps.values()):
        name = "difference"

    def score(group: Group) -> float:
        if name == "difference":
            return (gap["tightest"] or gap["nll"])["mean"] if (gap := gaps.get(id(group))) else 0
        if name == "pf_nll":
            return fmean(window_mean(each, name) for each in filtered(group.scored))
        return fmean(run.validation.get(name, math.inf) for run in group.scored)

    return name, sorted((group for group in groups if group.scored), key=score)


def _bound(runs: Sequence[Run]) -> dict[str, Any] | None:
    """The tightest bound that all seeds have, and `nll` on the same tokens."""
    if not runs:
        return None
    if found := filtered(runs):
        nll, tightest = (_spread([window_mean(each, name) for each in found]) for name in ("nll", "pf_nll"))
        tokens = sum(sum(source["targets"]) for source in found[0]["sources"].values())
    else:
        nll = tightest = _spread([run.validation["nll"] for run in runs])
        tokens = runs[0].validation.get("scored_tokens")
    name = "exact" if not runs[0].has_latent else "pf_nll" if found else "nll"
    return {"name": name, "filtered": bool(found), "tokens": tokens, "nll": nll, "tightest": tightest}


def _difference(group: Group, other: Group | None) -> dict[str, Any] | None:
    """Paired by window where the filter scored one text for both; otherwise of the validations' `nll`."""
    if other is None or not (pairs := _pairs(group, other)):
        return None
    tightest = None
    if found := filtered(run for pair in pairs for run in pair):
        by_seed = list(zip(found[::2], found[1::2], strict=True))
        nll, tightest = (paired_difference(by_seed, name) for name in ("nll", "pf_nll"))
        method = "windows and seeds" if len(pairs) > 1 else "windows"
    elif len(values := _gaps(pairs)) > 1:
        nll = {"mean": fmean(values), "stderr": stdev(values) / math.sqrt(len(values)), "values": values}
        method = "seeds"
    else:
        a, b = (run.stderr.get("nll") for run in pairs[0])
        nll, method = (
            {"mean": values[0], "stderr": a and b and math.hypot(a, b), "values": values},
            "unpaired",
        )
    return {"from": other.label, "error": method, "nll": nll, "tightest": tightest}


def _pairs(group: Group, other: Group | None) -> list[tuple[Run, Run]]:
    """Seed by seed, since equal seeds saw equal batches; only where both were scored alike."""

    def terms(run: Run) -> tuple:
        validation = run.validation
        return run.settings["seed"], run.fingerprint, validation["step"], validation.get("scored_tokens")

    if other is None or other is group:
        return []
    return [(a, b) for a in group.scored for b in other.scored if terms(a) == terms(b)]


def _gaps(pairs: Sequence[tuple[Run, Run]]) -> list[float]:
    return [a.validation["nll"] - b.validation["nll"] for a, b in pairs]


def _spread(values: Sequence[float | None]) -> dict[str, Any] | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return {"mean": fmean(known), "std": stdev(known) if len(known) > 1 else None, "values": known}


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
        found += [f"{run.name}: {text}" for run in group.scored if (text := run.history.course.setback())]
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
