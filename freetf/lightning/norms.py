"""The norms of each block's weights and gradient, which tell where a loss spike begins."""

from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from freetf.lightning.dashboards import tolerated
from freetf.lightning.parallel import gather


class BlockNorms(Callback):
    """Logs `grad_norm/PART` and `weight_norm/PART` every so many steps.

    A part is a block, such as `blocks.3`, or another child of the model, such as `embedding`.
    """

    def __init__(self, every: int = 1) -> None:
        self.every, self.due = every, False
        self.gradients: dict[str, Tensor] = {}

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.due = (trainer.global_step + 1) % self.every == 0

    def on_after_backward(self, trainer: Trainer, module: Any) -> None:
        """The last micro-batch's figures stand. Any later hook would see a clipped or dropped gradient."""
        if self.due:
            self.gradients = _norms({name: p.grad for name, p in module.model.named_parameters()})

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if not self.due:
            return
        found = {"grad_norm": self.gradients, "weight_norm": _norms(dict(module.model.named_parameters()))}
        metrics = {f"{kind}/{part}": gather(x).item() for kind in found for part, x in found[kind].items()}
        for logger in trainer.loggers:  # `module.log` would repeat them at every step until the next time
            with tolerated():
                logger.log_metrics(metrics, trainer.global_step)


def _norms(tensors: dict[str, Tensor | None]) -> dict[str, Tensor]:
    parts = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor is not None:
            depth = 2 if name.startswith("blocks.") else 1
            parts[".".join(name.split(".")[:depth])].append(tensor)
    return {part: torch.nn.utils.get_total_norm(members) for part, members in parts.items()}
