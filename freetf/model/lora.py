"""LoRA (arXiv:2106.09685): a frozen decoder whose matrices each learn an update of low rank.

peft would rename each matrix that it wraps, while blocks are filled, sharded and stored by name. Nor could
its adapters be drawn from the seed after sharding, as the other parameters of a model on the meta device are.
"""

from collections.abc import Iterable

import torch
from torch import nn

from freetf.errors import UserError
from freetf.model.layers import Adapter, Linear
from freetf.model.rng import build
from freetf.model.transformer import FreeTransformer, is_latent


def add_adapters(
    model: FreeTransformer, rank: int | None, alpha: float | None, seed: int, first_block: int = 0
) -> None:
    """Freezes the decoder, and adapts each matrix from `first_block` on. With no rank, it does nothing.

    The latent goes on training, and so does whatever a subclass adds. The logits stay as they were.
    """
    scale = rank and (alpha or rank) / rank
    if found := adapters(model):
        if (len(found[0].down), found[0].scale) != (rank, scale):
            raise UserError(
                f"the model has LoRA adapters of rank {len(found[0].down)}: give the lora_rank and "
                "lora_alpha that made them, or merge them with freetf.save and freetf.load."
            )
        return
    if rank is None:
        return
    if not isinstance(rank, int) or rank > model.config.d_model:
        raise UserError(
            f"lora_rank must be a whole number up to d_model ({model.config.d_model}), not {rank}."
        )
    decoder = decoder_names(model)
    for name, parameter in model.named_parameters():
        if name in decoder:
            parameter.requires_grad_(False)
    for index in range(first_block, len(model.blocks)):
        for name, layer in list(model.blocks[index].named_modules(prefix=f"blocks.{index}")):
            if isinstance(layer, Linear) and f"{name}.weight" in decoder:
                with torch.device(layer.weight.device):
                    adapter = build(seed, f"{name}.lora", Adapter, name, *layer.weight.shape, rank, scale)
                layer.lora = adapter.to(layer.weight.dtype)


def decoder_names(model: FreeTransformer) -> set[str]:
    """The parameters of the stock decoder with this model's config, which LoRA freezes."""
    with torch.device("meta"):
        return {name for name in FreeTransformer(model.config).state_dict() if not is_latent(name)}


def adapters(model: nn.Module) -> list[Adapter]:
    return [module for module in model.modules() if isinstance(module, Adapter)]


def adapted(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The matrices among `names` that have an adapter, each with the names of its `up` and `down`."""
    layers = [name.removesuffix(".lora.up") for name in names if name.endswith(".lora.up")]
    return {f"{layer}.weight": (f"{layer}.lora.up", f"{layer}.lora.down") for layer in layers}
