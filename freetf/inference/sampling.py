"""From logits to the next token."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.model.precision import widen


@dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, then top-p. A temperature of 0 takes the likeliest token."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"the temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top-k must be at least 1, or 0 for every token, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top-p must be above 0 and at most 1, not {self.top_p}.")

    @classmethod
    def of(
        cls, config: FreeTransformerConfig, temperature: float | None, top_k: int | None, top_p: float | None
    ) -> Self:
        """The model's own `sampling` in place of each None. A `top_k` of 0 keeps every token."""
        own = config.sampling or {}
        if temperature is None:
            temperature = own.get("temperature", 1.0)
            if temperature == 0 and (top_k, top_p) != (None, None):  # a greedy model would ignore them
                temperature = 1.0
        top_k = own.get("top_k") if top_k is None else top_k
        top_p = own.get("top_p") if top_p is None else top_p
        return cls(temperature, top_k or None, None if top_p == 1 else top_p)

    def __call__(self, logits: Tensor, noise: Tensor) -> Tensor:
        """Tokens (B, 1) from logits (B, vocab), by inverting the distribution at `noise` (B, 1) in (0, 1)."""
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        order = None
        if self.top_k is not None or self.top_p is not None:
            logits, order = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        # Only a very low temperature needs float64. The sums always do, or they would lose the rare tokens.
        logits = logits.double() if self.temperature < 0.01 else widen(logits)
        probabilities = torch.softmax(logits / self.temperature, -1).double()
        if self.top_p is not None:
            probabilities *= probabilities.cumsum(-1) - probabilities < self.top_p
        cumulative = probabilities.cumsum_(-1)
        chosen = torch.searchsorted(cumulative, noise * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
        return chosen if order is None else order.gather(1, chosen)
