"""How far a run has come."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunState:
    """With the weights and the optimizer's moments, all that a checkpoint has to hold."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # spent in training steps
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_nll: float | None = None
    summary: dict[str, Any] = field(default_factory=dict)  # of the last validation
    sample: str = ""
