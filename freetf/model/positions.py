"""Where each token stands: its rotary angles, the tokens that it may attend to, and its latent's span."""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from freetf.model import ops
from freetf.model.cache import KVCache
from freetf.model.config import FreeTransformerConfig
from freetf.model.precision import widen

PADDING = -1


@dataclass
class AttentionContext:
    """A batch's rotary angles, attention mask and KV cache."""

    rotation: ops.Rotation
    mask: Any  # None, a boolean (B, 1, T, keys), or what `ops.segment_mask` gives
    causal: bool  # asks attention for its own causal mask, in place of `mask`
    cache: KVCache | None = None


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
        self.spans: Spans | None = None  # None if each position has a latent of its own
        span = 0 if config.has_modes else config.latent_span
        if config.latent_bits and span != 1:
            self.spans = find_spans(span, positions.expand(x.shape[:2]), mask, documents)

    def decoder(self, draws: int = 1) -> AttentionContext:
        """The context of the causal blocks, with every row repeated `draws` times."""
        if self.cache is not None and self.continues:
            mask = repeat_rows(self.cache.visible(), draws)
        else:
            mask = self._mask(repeat_rows(self.segments, draws), causal=True)
        cos, sin = (x if len(x) == 1 else repeat_rows(x, draws) for x in (self.cos, self.sin))
        return AttentionContext(ops.Rotation(cos, sin), mask, mask is None and not self.continues, self.cache)

    def encoder(self) -> AttentionContext:
        """The context of the encoder, which sees all the tokens of this pass and no cache."""
        return AttentionContext(ops.Rotation(self.cos, self.sin), self._mask(self.segments, False), False)

    def _mask(self, segments: Tensor | None, causal: bool) -> Any:
        if segments is None:
            return None
        return ops.segment_mask(segments, causal, self.head_size, self.cache is not None)


def find_segments(mask: Tensor | None, documents: Tensor | None) -> Tensor | None:
    """Numbers (B, T) each row's documents from 0, and padding as PADDING. None: every row is one segment."""
    if documents is None:
        return None if mask is None else torch.where(mask, 0, PADDING)
    segments = (documents.diff(dim=1, prepend=documents[:, :1]) != 0).cumsum(1)
    return segments if mask is None else torch.where(mask, segments, PADDING)


def longest_segment(tokens: Tensor, mask: Tensor | None, documents: Tensor | None) -> int:
    """The most real tokens that one document of a row of tokens (B, T) has."""
    if (segments := find_segments(mask, documents)) is None:
        return tokens.shape[1]
    return max(int(row[row != PADDING].bincount(minlength=1).max()) for row in segments)


@dataclass
class Spans:
    """The runs of positions that share one latent, in one forward pass. Every field is (B, T).

    Padding belongs to the span before it, and counts for nothing.
    """

    starts: Tensor  # the index of the span's first position; 0 if the pass does not hold it
    offsets: Tensor  # the position's number within its span
    sizes: Tensor  # how many of the span's positions the pass holds
    real: Tensor  # false on padding
    inherited: Tensor  # whether the span began in an earlier pass

    @property
    def opens(self) -> Tensor:
        """Whether the position is its span's first."""
        return self.real & (self.offsets == 0)

    def pool(self, values: Tensor) -> Tensor:
        """Gives each position the sum of its span's values (B, T, n), over the root of their number."""
        index = self.starts.unsqueeze(2).expand_as(values)
        sums = torch.zeros_like(values).scatter_add(1, index, torch.where(self.real.unsqueeze(2), values, 0))
        return sums.gather(1, index) * self.sizes.unsqueeze(2).to(values.dtype).rsqrt()

    def share(self, flags: Tensor) -> Tensor:
        """The share of each position's span on which the flags (B, T) are true."""
        counts = torch.zeros_like(self.starts).scatter_add(1, self.starts, (flags & self.real).long())
        return self.from_start(counts) / self.sizes

    def from_start(self, values: Tensor) -> Tensor:
        """Gives each position the value (B, T) or (B, T, n) that its span's first position has."""
        return values.take_along_dim(self.starts.view(*self.starts.shape, *[1] * (values.ndim - 2)), 1)

    def hold(self, codes: Tensor, earlier: Tensor | None) -> Tensor:
        """Each span keeps its first position's code. One begun in an earlier pass keeps `earlier` (B, 1)."""
        codes = self.from_start(codes)
        return codes if earlier is None else torch.where(self.inherited, earlier, codes)

    def turn(self, vectors: Tensor) -> Tensor:
        """Rotates each pair of channels of (B, T, d) by the position's offset, each at a speed of its own.

        Attention knows only distances. This tells the encoder where in the span it saw something, and lets
        one row of the table say something else at each offset. The slowest pair stands still.
        """
        wide, pairs = widen(vectors), vectors.shape[2] // 2
        speeds = math.pi * (torch.arange(pairs, device=wide.device, dtype=wide.dtype) / pairs) ** 2
        angles = self.offsets.unsqueeze(2) * speeds
        (a, b, odd), cos, sin = wide.tensor_split([pairs, 2 * pairs], 2), angles.cos(), angles.sin()
        return torch.cat((a * cos - b * sin, a * sin + b * cos, odd), 2).to(vectors.dtype)

    def unfinished(self, length: int) -> Tensor:
        """The positions of each row's last span, unless it has reached its full `length`."""
        return (self.starts == self.starts[:, -1:]) & (self.sizes != length)

    def repeat(self, draws: int) -> "Spans":
        """A copy with each row `draws` times."""
        if draws == 1:
            return self
        return Spans(*(getattr(self, field.name).repeat_interleave(draws, 0) for field in fields(self)))


def find_spans(length: int, positions: Tensor, mask: Tensor | None, documents: Tensor | None) -> Spans:
    """Cuts each row, or each of its documents, into spans of `length` positions; with 0, into one.

    `positions` (B, T) count a row's real tokens, those in a cache too.
    """
    real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask
    if documents is not None:
        before = positions + (~real).long()  # real tokens before each position
        boundaries = documents.diff(dim=1, prepend=documents[:, :1]) != 0
        positions = positions - torch.where(boundaries, before, 0).cummax(1).values
    offsets = positions % length if length else positions
    opens = real & (offsets == 0)
    starts = torch.where(opens, torch.arange(real.shape[1], device=real.device), 0).cummax(1).values
    sizes = torch.zeros_like(starts).scatter_add(1, starts, real.long()).gather(1, starts)
    return Spans(starts, offsets, sizes.clamp(min=1), real, opens.cumsum(1) == 0)


def settled_positions(length: int, prompt: int) -> int:
    """How many of a prompt's positions lie in spans of this `length` that end within it."""
    return prompt - prompt % length if length else 0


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
