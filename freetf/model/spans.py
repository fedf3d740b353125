"""Spans: runs of positions that share one latent."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from freetf.model.precision import widen


@dataclass
class Spans:
    """The span of each position in one forward pass; every field is (B, T).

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
        """With each row `draws` times."""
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
