"""Where each token stands, and which tokens it may attend to."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from freetf.model import kernels
from freetf.model.cache import KVCache
from freetf.model.config import FreeTransformerConfig
from freetf.model.rope import rotate, rotation

PADDING = -1


@dataclass
class Layout:
    """What attention needs to know of a batch."""

    cos: Tensor
    sin: Tensor
    mask: Any  # None, a boolean (B, 1, T, keys), or a flex-attention BlockMask
    causal: bool  # asks attention for its own causal mask, in place of `mask`
    cache: KVCache | None = None
    # In a CPU's decoding step, RoPE as a matrix (B, head size, head size): one operation in place of six.
    turn: Tensor | None = None


def find_segments(mask: Tensor | None, documents: Tensor | None) -> Tensor | None:
    """Numbers (B, T) each row's documents from 0, and padding as PADDING. None: every row is one segment."""
    if documents is None:
        return None if mask is None else torch.where(mask, 0, PADDING)
    segments = (documents.diff(dim=1, prepend=documents[:, :1]) != 0).cumsum(1)
    return segments if mask is None else torch.where(mask, segments, PADDING)


class Arrangement:
    """The positions and segments of one forward pass, from which each part of the model takes its Layout."""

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
        self.rows = len(x)
        self.stepping = self.continues and x.shape[1] == 1 and kernels.by_hand(x)
        if cache is not None:
            positions = cache.advance(x[..., 0], mask)
        elif mask is not None:
            positions = mask.cumsum(1) - 1
        else:
            positions = torch.arange(x.shape[1], device=x.device).unsqueeze(0)
        self.cos, self.sin = rotation(config, positions, x.dtype)
        # Flex attention compiles for each shape and has no CPU backward: it pays in GPU training only.
        self.sparse = x.is_cuda and torch.is_grad_enabled() and cache is None and config.head_size >= 16

    def decoder(self, draws: int = 1) -> Layout:
        """For the causal blocks, with every row repeated `draws` times."""
        if self.cache is not None and self.continues:
            mask = repeat_rows(self.cache.visible(), draws)
        else:
            mask = self._mask(repeat_rows(self.segments, draws), causal=True)
        cos, sin = (x if len(x) == 1 else repeat_rows(x, draws) for x in (self.cos, self.sin))
        layout = Layout(cos, sin, mask, mask is None and not self.continues, self.cache)
        if self.stepping:
            identity = torch.eye(2 * cos.shape[-1], dtype=cos.dtype)
            layout.turn = rotate(identity, cos[:, 0], sin[:, 0]).expand(self.rows * draws, -1, -1)
        return layout

    def encoder(self) -> Layout:
        """For the non-causal block, which sees the tokens of this pass and no cache."""
        return Layout(self.cos, self.sin, self._mask(self.segments, causal=False), causal=False)

    def _mask(self, segments: Tensor | None, causal: bool) -> Any:
        if segments is None:
            return None
        if self.sparse:
            return block_mask(segments, causal)
        same = segments[:, None, :, None] == segments[:, None, None, :]
        return same.tril() if causal else same


def block_mask(segments: Tensor, causal: bool) -> Any:
    """The block-sparse form of "same segment", and "not later" if `causal`."""
    from torch.nn.attention.flex_attention import create_block_mask

    def same(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return segments[row, query] == segments[row, key]

    def same_and_earlier(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return same(row, head, query, key) & (key <= query)

    rows, length = segments.shape
    return create_block_mask(
        same_and_earlier if causal else same, rows, None, length, length, segments.device
    )


def repeat_rows(x: Any, draws: int) -> Any:
    """Row b of a tensor becomes rows b * draws to (b + 1) * draws - 1; None stays None."""
    if x is None or draws == 1:
        return x
    return x.unsqueeze(1).expand(-1, draws, *x.shape[1:]).flatten(0, 1)
