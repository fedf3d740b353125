"""Rotary position embedding. Channel i pairs with channel i + size / 2, as in transformers' Llama."""

import math

import torch
from torch import Tensor

from freetf.model.config import FreeTransformerConfig


def frequencies(config: FreeTransformerConfig, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Radians per position of each pair, (head_size / 2,)."""
    size, scaling = config.head_size, config.rope_scaling
    pair = torch.arange(size // 2, device=device, dtype=dtype)
    plain = 1.0 / config.rope_theta ** (2 * pair / size)
    if scaling is None:
        return plain
    slowed = plain / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    # Both other kinds keep the pairs that turn often within the original context, and slow the rest.
    context = scaling["original_max_position_embeddings"]
    if scaling["rope_type"] == "llama3":
        few, many = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = (plain * context / math.tau - few) / (many - few)
    else:
        first, last = (
            size * math.log(context / (turns * math.tau)) / (2 * math.log(config.rope_theta))
            for turns in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
        )
        if scaling.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        kept = 1 - (pair - first) / max(last - first, 1e-3)
    return torch.lerp(slowed, plain, kept.clamp(0, 1))


def rotation(config: FreeTransformerConfig, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Cosines and sines (B, T, 1, head_size / 2) for positions (B, T), in at least float32.

    They are not buffers, so that casting the model to bf16 cannot make neighbouring positions equal.
    """
    dtype = torch.promote_types(dtype, torch.float32)
    angles = positions[..., None, None].to(dtype) * frequencies(config, positions.device, dtype)
    scaling = config.rope_scaling
    if scaling is None or scaling["rope_type"] != "yarn":
        return angles.cos(), angles.sin()
    gain = scaling.get("attention_factor") or 1 + 0.1 * math.log(max(scaling["factor"], 1))
    return angles.cos() * gain, angles.sin() * gain


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair of x (B, T, heads, head_size) by its angle."""
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(x.dtype)
