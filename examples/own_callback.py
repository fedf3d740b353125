"""A callback of your own, given on the command line. In a clone:

freetf train model=free_tiny data=synthetic train.steps=20 run_dir=runs/drift \
    +callbacks.drift._target_=examples.own_callback.Drift +callbacks.drift.parameter=table.weight

What it logs goes to metrics.jsonl and to every logger.
"""

from typing import Any

import lightning as L
import torch


class Drift(L.Callback):
    """Logs how far one of the model's parameters has moved since the first step. It expects no FSDP."""

    def __init__(self, parameter: str) -> None:
        self.parameter = parameter
        self.first: torch.Tensor | None = None

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        if self.first is None:
            self.first = module.model.get_parameter(self.parameter).detach().clone()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, *_: Any) -> None:
        if self.first is not None:
            moved = module.model.get_parameter(self.parameter).detach() - self.first.to(module.device)
            module.log("train/drift", moved.norm())

    # Checkpoints keep a callback's state, so the metric goes on where it was after a resume.
    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first = state_dict["first"]
