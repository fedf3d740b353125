"""What transformers' `generate` carries from pass to pass: the latents' noise, and the KV cache."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from freetf.errors import UserError
from freetf.model.cache import KVCache
from freetf.model.latent import unpack_bits


@dataclass
class Latents:
    """The noise of one `generate` call, so that each position's code is drawn once even without a cache.

    A prompt's beams share theirs: beams then compete on their tokens, and reordering them moves no noise.
    """

    beams: int = 1
    noise: Tensor | None = None  # (rows, slots, bits)

    def extend(self, like: Tensor, slots: int, bits: int) -> Tensor:
        """The noise (rows, slots, bits) for the rows of `like`. torch's generator gives what is missing."""
        known = [] if self.noise is None else [self.noise]
        missing = slots - sum(part.shape[1] for part in known)
        shared = torch.rand(len(like) // self.beams, missing, bits, device=like.device)
        self.noise = torch.cat([*known, shared.repeat_interleave(self.beams, 0)], 1)
        return self.noise

    def fix(self, codes: Tensor, bits: int) -> None:
        """Makes the noise one that gives these codes (rows, slots) from any prior."""
        self.noise = torch.where(unpack_bits(codes, bits).bool(), -1.0, 2.0)


class CacheView(KVCache):
    """Shows a transformers cache to one forward pass, so that `generate` can still reorder its rows."""

    def __init__(self, past: Any, tokens: Tensor, mask: Tensor | None, layers: int) -> None:
        self.past = past
        if not isinstance(past, transformers.DynamicCache):
            raise UserError(f"a {type(past).__name__} is not supported: use the default, a DynamicCache.")
        held = past.get_seq_length()
        super().__init__(held + tokens.shape[1])
        if held:
            self.advance(tokens.new_zeros(len(tokens), held), None if mask is None else mask[:, :held])
        self.code_layer = layers
        if held and len(past.layers) > layers:
            self.codes = self.past.layers[layers].keys[:, 0, -1]

    def keep_codes(self, codes: Tensor) -> None:
        """As one more layer, which beam search reorders with the rest."""
        while len(self.past.layers) <= self.code_layer:
            self.past.layers.append(transformers.DynamicLayer())
        self.past.update(codes[:, None, :, None], codes[:, None, :, None], self.code_layer)

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.past.update(k, v, layer)
