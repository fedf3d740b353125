"""The KV cache: the keys and values of the positions that a model has already read."""

import copy

import torch
from torch import Tensor

from freetf.errors import UserError


class KVCache:
    """A KV cache of `capacity` slots a row, padding included. The first forward pass allocates it.

    A `static` cache always shows attention every slot and counts on the device, so that a decoding
    step has fixed shapes and can be replayed as a CUDA graph.
    """

    def __init__(self, capacity: int, static: bool = False) -> None:
        self.capacity, self.static = capacity, static
        self.length = 0
        self.padded = False
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # (rows, kv heads, capacity, head size) each
        self.real = self.slots = self._next_slot = torch.empty(0)
        self.codes: Tensor | None = None  # (rows, 1), the newest position's, if a latent spans several

    def advance(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """Gives tokens (B, T) the next slots, and returns their positions (B, T), which skip padding."""
        rows, length = tokens.shape
        if self.length + length > self.capacity:
            raise UserError(f"the cache holds {self.capacity} positions and is full: make a larger one")
        if self.length == 0:
            self.real = torch.zeros(rows, self.capacity, dtype=torch.bool, device=tokens.device)
            self._next_slot = torch.zeros((), dtype=torch.int64, device=tokens.device)
        self.padded |= mask is not None
        mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask
        positions = self.real.sum(1, keepdim=True) + mask.cumsum(1) - 1
        self.slots = self._next_slot + torch.arange(length, device=tokens.device)
        self.real.index_copy_(1, self.slots, mask)
        self._next_slot += length
        self.length += length
        return positions

    def visible(self) -> Tensor | None:
        """The mask (B, 1, T, slots) of the slots that the newest tokens may attend to; None if all."""
        if len(self.slots) == 1 and not (self.padded or self.static):
            return None
        keys = torch.arange(self._shown, device=self.slots.device)
        queries = self.slots.unsqueeze(1)
        # Padding attends to itself, so that no row of the softmax is empty.
        return (self.real[:, None, None, : self._shown] & (keys <= queries)) | (keys == queries)

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the newest keys and values (rows, kv heads, T, head size); returns all to attend to."""
        first = layer not in self.layers
        if first:
            shape = (*k.shape[:2], self.capacity, k.shape[3])
            new = k.new_zeros if self.static else k.new_empty  # only a static cache shows unwritten slots
            self.layers[layer] = (new(shape), new(shape))
        keys, values = self.layers[layer]
        keys.index_copy_(2, self.slots, k)
        values.index_copy_(2, self.slots, v)
        return (k, v) if first else (keys[:, :, : self._shown], values[:, :, : self._shown])

    def keep_codes(self, codes: Tensor) -> None:
        """Notes the codes (rows, T) of the newest positions. In place, for a CUDA graph's sake."""
        self.codes = codes[:, -1:].clone() if self.codes is None else self.codes.copy_(codes[:, -1:])

    def select(self, rows: Tensor) -> "KVCache":
        """An independent cache of the given rows, which may repeat. Each row takes its draws along."""
        chosen = copy.copy(self)
        chosen.real, chosen._next_slot = self.real[rows], self._next_slot.clone()

        def pick(x: Tensor) -> Tensor:
            return x.unflatten(0, (len(self.real), -1))[rows].flatten(0, 1)

        chosen.layers = {layer: (pick(k), pick(v)) for layer, (k, v) in self.layers.items()}
        chosen.codes = None if self.codes is None else pick(self.codes)
        return chosen

    @property
    def _shown(self) -> int:
        return self.capacity if self.static else self.length
