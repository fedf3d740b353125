"""Training steps in bf16 on a CPU that has instructions for it. All else stays in float32 there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch.plugins import Precision

from freetf.config.schema import RunConfig
from freetf.model.config import FreeTransformerConfig
from freetf.model.precision import autocast, cpu_has_bf16

MIN_WIDTH = 128  # a narrower model's step goes to other work than products


def has_bf16_steps(settings: RunConfig, config: FreeTransformerConfig, gpu: bool) -> bool:
    """Whether `trainer.precision=auto` means `Bf16Steps`. It was measured only on models from scratch."""
    automatic = settings.trainer.precision == "auto" and not gpu
    return automatic and settings.init_from is None and config.d_model >= MIN_WIDTH and cpu_has_bf16()


class Bf16Steps(Precision):
    """Autocast in the passes that have a gradient, so that a validation still equals `freetf eval`."""

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with autocast(torch.device("cpu"), "bf16" if torch.is_grad_enabled() else "fp32"):
            yield
