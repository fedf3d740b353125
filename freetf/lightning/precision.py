"""Lightning's precision plugin for a CPU that multiplies in bf16."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch.plugins import Precision

from freetf.model.precision import autocast


class Bf16Steps(Precision):
    """Autocast in the passes that have a gradient, so that a validation still equals `freetf eval`."""

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with autocast(torch.device("cpu"), "bf16" if torch.is_grad_enabled() else "fp32"):
            yield
