"""What an export is checked with: freetf's own results, in little memory, and the two comparisons."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.model.transformer import FreeTransformer
from freetf.weights.tensors import Weights

_OUTCOME = "Nothing was written."


class _StreamedBlock(nn.Module):
    """A block on the meta device, which has its weights only while it runs."""

    def __init__(self, block: nn.Module, name: str, weights: Weights) -> None:
        super().__init__()
        self.block, self.name, self.weights = block, name, weights

    def forward(self, *inputs: Any) -> Tensor:
        return functional_call(self.block, read_state(self.block, self.name, self.weights), inputs)


def streamed_model(config: FreeTransformerConfig, weights: Weights) -> FreeTransformer:
    """The float32 model in eval mode, with one block's weights in memory at a time."""
    with torch.device("meta"):
        model = FreeTransformer(config)
    for name, part in model.named_children():
        if part is not model.blocks:
            part.load_state_dict(read_state(part, name, weights), assign=True)
    for i, block in enumerate(model.blocks):
        model.blocks[i] = _StreamedBlock(block, f"blocks.{i}", weights)
    return model.eval()


def read_state(module: nn.Module, name: str, weights: Weights) -> dict[str, Tensor]:
    """The float32 state of the module that has this name in its model."""
    return {key: weights[f"{name}.{key}"].read().float() for key in module.state_dict()}


def require_same_ids(engine: str, what: str, found: list[int], wanted: list[int]) -> None:
    for position, (theirs, ours) in enumerate(zip_longest(found, wanted)):
        if theirs != ours:
            raise UserError(
                f"{engine} tokenizes {what} otherwise than freetf: token {position} is {theirs}, not {ours}. "
                f"The model would answer worse there. {_OUTCOME}"
            )


def require_close(engine: str, found: Tensor, wanted: Tensor, tolerance: float) -> float:
    """The largest difference between two tensors of logits, which must be at most `tolerance`."""
    if not wanted.isfinite().all():
        raise UserError(f"the model's own logits are not finite: use an earlier checkpoint. {_OUTCOME}")
    if not (error := float((found - wanted).abs_().max())) <= tolerance:
        raise UserError(
            f"the logits in {engine} differ from freetf's by {error:.2g}, and the tolerance is "
            f"{tolerance:.2g}. If the weights were rounded, try --dtype f32. {_OUTCOME}"
        )
    return error
