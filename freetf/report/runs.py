"""What a report knows about a run."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Any


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


@dataclass
class Texts:
    """What a run's model reads and writes."""

    step: int | None = None  # of the weights
    passages: list[list[tuple[str, float | None]]] = field(default_factory=list)  # text, and KL in bits
    prompt: str = ""
    samples: list[str] = field(default_factory=list)
    shared_samples: list[str] = field(default_factory=list)  # with one latent sequence
    notes: list[str] = field(default_factory=list)  # on what is missing, and why


@dataclass
class Run:
    name: str
    settings: dict[str, Any]  # by keys such as "model.free_bits"
    fingerprint: dict[str, str]
    parameters: int
    metrics: list[dict[str, Any]]
    variant: str | None = None  # its name in a sweep

    @property
    def has_latent(self) -> bool:
        return bool(self.settings["model.latent_bits"])

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @cached_property
    def figures(self) -> dict[str, Any]:
        """The last validation's finite figures under their bare names, with its step; empty before one."""
        record: dict[str, Any] = next((r for r in reversed(self.metrics) if "val/nll" in r), {})
        return {
            key.removeprefix("val/"): value
            for key, value in record.items()
            if (key == "step" or key.startswith("val/")) and is_number(value)
        }

    @property
    def kl_per_bit(self) -> list[float]:
        return [value for key, value in sorted(self.figures.items()) if key.startswith("kl_per_bit/")]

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
        first, last = self.settings["model.free_bits"], self.settings.get("train.final_free_bits")
        return first if last is None else first + (last - first) * step / self.settings["train.steps"]
