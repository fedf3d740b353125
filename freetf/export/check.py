"""What an export is checked with: freetf's own results, in little memory, and the two comparisons."""

from collections.abc import Mapping
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor, nn

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.model.transformer import FreeTransformer
from freetf.weights.tensors import Weights

_OUTCOME = "Nothing was written."


def streamed_model(config: FreeTransformerConfig, weights: Weights) -> FreeTransformer:
    """The float32 model in eval mode. A block has its weights only while it runs."""
    with torch.device("meta"):
        model = FreeTransformer(config)
    for name, part in model.named_children():
        if part is not model.blocks:
            fill(name, weights, part)
    stream({f"blocks.{i}": block for i, block in enumerate(model.blocks)}, weights)
    return model.eval()


def stream(modules: Mapping[str, nn.Module], weights: Weights) -> None:
    """Makes each of the named modules read its weights when it is called, and drop them afterwards."""

    def drop(module: nn.Module, *_: object) -> None:
        module.to("meta")

    for name, module in modules.items():
        module.register_forward_pre_hook(partial(fill, name, weights))
        module.register_forward_hook(drop)


def fill(name: str, weights: Weights, module: nn.Module, *_: object) -> None:
    """Gives the module, which has this name in its model, its weights in float32."""
    state = {key: weights[f"{name}.{key}"].read().float() for key in module.state_dict()}
    module.load_state_dict(state, assign=True)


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
