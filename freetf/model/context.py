"""Where each token stands, as rotary angles, and which tokens it may attend to."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from freetf.model import ops
from freetf.model.cache import KVCache
from freetf.model.config import FreeTransformerConfig
from freetf.model.spans import Spans, find_spans

PADDING = -1


@dataclass
class AttentionContext:
    """What attention needs to know of a batch."""

    rotation: ops.Rotation
    mask: Any  # None, a boolean (B, 1, T, keys), or what `ops.segment_mask` gives
    causal: bool  # asks attention for its own causal mask, in place of `mask`
    cache: KVCache | None = None


def find_segments(mask: Tensor | None, documents: Tensor | None) -> Tensor | None:
    """Numbers (B, T) each row's documents from 0, and padding as PADDING. None: every row is one segment."""
    if documents is None:
        return None if mask is None else torch.where(mask, 0, PADDING)
    segments = (documents.diff(dim=1, prepend=documents[:, :1]) != 0).cumsum(1)
    return segments if mask is None else torch.where(mask, segments, PADDING)


class Positions:
    """The positions and segments of one forward pass, which give each block its AttentionContext."""

    def __init__(
        self,
        config: FreeTransformerConfig,
        x: Tensor,
        mask: Tensor | None,
        documents: Tensor | None,
        cache: KVCache | None,
    ) -> None:
        self.segments, self.cache = find_segments(mask, documents), cache
        self.continues = cache is not None and cache.length > 0
        self.head_size = config.head_size
        if cache is not None:
            positions = cache.advance(x[..., 0], mask)
        elif mask is not None:
            positions = mask.cumsum(1) - 1
        else:
            positions = torch.arange(x.shape[1], device=x.device).unsqueeze(0)
        self.cos, self.sin = rotation(config, positions, x.dtype)
        self.spans: Spans | None = None  # if each position has a latent of its own
        if config.latent_bits and config.latent_span != 1:
            self.spans = find_spans(config.latent_span, positions.expand(x.shape[:2]), mask, documents)

    def decoder(self, draws: int = 1) -> AttentionContext:
        """For the causal blocks, with every row repeated `draws` times."""
        if self.cache is not None and self.continues:
            mask = repeat_rows(self.cache.visible(), draws)
        else:
            mask = self._mask(repeat_rows(self.segments, draws), causal=True)
        cos, sin = (x if len(x) == 1 else repeat_rows(x, draws) for x in (self.cos, self.sin))
        return AttentionContext(ops.Rotation(cos, sin), mask, mask is None and not self.continues, self.cache)

    def encoder(self) -> AttentionContext:
        """For the non-causal block, which sees the tokens of this pass and no cache."""
        return AttentionContext(ops.Rotation(self.cos, self.sin), self._mask(self.segments, False), False)

    def _mask(self, segments: Tensor | None, causal: bool) -> Any:
        if segments is None:
            return None
        return ops.segment_mask(segments, causal, self.head_size, self.cache is not None)


def frequencies(config: FreeTransformerConfig, device: torch.device, dtype: torch.dtype) -> Tensor:
    """RoPE's radians per position, (head_size / 2,). Channel i pairs with i + size / 2, as in Llama."""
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


def repeat_rows(x: Any, draws: int) -> Any:
    """Row b of a tensor becomes rows b * draws to (b + 1) * draws - 1; None stays None."""
    if x is None or draws == 1:
        return x
    return x.unsqueeze(1).expand(-1, draws, *x.shape[1:]).flatten(0, 1)
