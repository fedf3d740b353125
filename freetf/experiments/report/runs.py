"""What a report knows about a run. Its size does not depend on the number of steps."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from freetf.advice import TrainingHistory, is_finite, validation_metrics
from freetf.config.keys import ramp
from freetf.runs.ranking import Likelihood

MAX_POINTS = 150
MAX_SPEEDS = 10_000
CURVES = (
    "train/ce", "train/kl_bits", "train/lr", "train/grad_norm",
    "val/nll", "val/ce", "val/prior_ce", "val/kl_bits", "val/reach", "val/code_bits",
)  # fmt: skip
# From the start of a path that leaves the working directory to the text's last slash: names may hold spaces.
_FOLDERS = re.compile(r"(?<![\w<*/.-])(~[\w.-]*|\.\.?(/\.\.)*)?/(?=\S)(.*/)?")


class Curve:
    """A metric over the steps, in at most MAX_POINTS stretches, which double in length as it grows."""

    def __init__(self) -> None:
        self._length = 1
        self._stretches: list[tuple[int, float, float, float]] = []  # count, two sums, the highest value

    def add(self, step: int, value: float) -> None:
        stretches, new = self._stretches, (1, step, value, value)
        if stretches and stretches[-1][0] < self._length:
            stretches[-1] = self._join(stretches[-1], new)
            return
        if len(stretches) == MAX_POINTS:
            stretches[:] = map(self._join, stretches[::2], stretches[1::2])
            self._length *= 2
        stretches.append(new)

    @staticmethod
    def _join(a: tuple, b: tuple) -> tuple[int, float, float, float]:
        return a[0] + b[0], a[1] + b[1], a[2] + b[2], max(a[3], b[3])

    @property
    def means(self) -> list[tuple[float, float]]:
        return [(steps / count, values / count) for count, steps, values, _ in self._stretches]

    @property
    def peaks(self) -> list[tuple[float, float]]:
        return [(steps / count, peak) for count, steps, _, peak in self._stretches]


class RunMetrics:
    """A run's curves, speed and last validation, from one pass over the lines of metrics.jsonl."""

    def __init__(self, records: Iterable[Mapping[str, Any]]) -> None:
        self.step, self.history = 0, TrainingHistory()
        self.curves: dict[str, Curve] = defaultdict(Curve)
        last: Mapping[str, Any] = {}
        speeds: list[float] = []
        stride = 1
        for number, record in enumerate(records):
            self.step = record["step"]
            self.history.add(record)
            values = {key: record[key] for key in CURVES if is_finite(record.get(key))}
            if "train/ce" in values and "train/kl_bits" in values:
                values["train/nll"] = values["train/ce"] + values["train/kl_bits"] * math.log(2)
            for key, value in values.items():
                self.curves[key].add(self.step, value)
            if number % stride == 0 and is_finite(record.get("train/tokens_per_s")):
                speeds.append(record["train/tokens_per_s"])
                if len(speeds) > MAX_SPEEDS:
                    speeds, stride = speeds[::2], stride * 2
            last = record if "val/nll" in record else last
        self.tokens_per_s = median(speeds) if speeds else None  # start-up and compilation do not move it
        self.validation: dict[str, Any] = {"step": last["step"]} | validation_metrics(last) if last else {}


@dataclass(eq=False)
class Run:
    """A run's settings and metrics."""

    path: Path
    name: str  # shown in place of the path
    settings: dict[str, Any]  # by keys such as "model.free_bits"
    compared: dict[str, Any]  # the settings that can tell its model from another
    fingerprint: dict[str, str]
    parameters: int
    metrics: RunMetrics
    variant: str | None = None  # its model's name in `freetf compare`
    likelihood: Likelihood | None = None  # the particle filter's, at the last validation's step
    weights: Path | None = None  # a checkpoint to examine in place of the newest
    held_out: bool = True  # false if a run that it comes from may have trained on its validation text

    @property
    def has_latent(self) -> bool:
        return bool(self.settings["model.latent_bits"])

    @property
    def has_modes(self) -> bool:
        return self.has_latent and self.settings.get("model.latent_posterior") == "exact"

    @property
    def has_encoder(self) -> bool:
        """Whether the latent is the paper's, which has a KL budget and makes `nll` a bound."""
        return self.has_latent and not self.has_modes

    @property
    def step(self) -> int:
        return self.metrics.step

    @property
    def validation(self) -> dict[str, Any]:
        """The last validation's finite metrics under their bare names, with its step; empty before one."""
        return self.metrics.validation

    @property
    def kl_per_bit(self) -> list[float]:
        return [value for key, value in sorted(self.validation.items()) if key.startswith("kl_per_bit/")]

    def curve(self, key: str) -> list[tuple[float, float]]:
        return self.metrics.curves[key].means

    def budget(self, step: int) -> float:
        """Kappa at a step, in bits per token."""
        first, final = self.settings["model.free_bits"], self.settings.get("train.final_free_bits")
        return ramp(first, final, step, self.settings["train.steps"])


@dataclass
class Findings:
    """What a run's model reads and writes. The probes' results are those of freetf.inference.diagnostics."""

    step: int | None = None  # of the weights
    passages: list[list[Any]] = field(default_factory=list)  # of (text, gain in nats, KL in bits)
    prompt: str = ""
    samples: list[str] = field(default_factory=list)
    shared_samples: list[str] = field(default_factory=list)  # with one latent sequence
    notes: list[str] = field(default_factory=list)  # on what is missing, and why
    probed_tokens: int = 0
    reach: Any = None
    bits: list[Any] = field(default_factory=list)
    sample_scores: list[Any] = field(default_factory=list)
    codes: list[Any] = field(default_factory=list)  # with modes, the description of each
    code_source: str = ""  # the examples behind those, in words
    code_answers: list[Any] = field(default_factory=list)  # prompts, each with every code's answer


def without_folders(value: Any) -> Any:
    """A setting or an override for a file that people pass on: each path is cut down to its last name."""
    if isinstance(value, Mapping):
        return {key: without_folders(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(inner) for inner in value]
    return _FOLDERS.sub("…/", value) if isinstance(value, str) else value


def short_names(paths: Sequence[Path]) -> list[str]:
    """Each folder's name, behind as few of its parents' as tell it from the others."""
    parts = [Path(os.path.abspath(path)).parts[1:] for path in paths]  # noqa: PTH100, as a link keeps its name
    depth = 1
    while len({own[-depth:] for own in parts}) < len(set(parts)):
        depth += 1
    return [os.fsencode("/".join(own[-depth:])).decode(errors="replace") for own in parts]
