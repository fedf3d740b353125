"""Controls for modes: models to give `freetf.train(model=...)` and `freetf.load(model_class=...)`."""

from typing import Any

import torch
from torch import Tensor

from freetf import FreeTransformer, FreeTransformerConfig
from freetf.model.modes import Modes, Trial
from freetf.model.positions import AttentionContext, repeat_rows
from freetf.model.rng import build, model_seed


class _RandomChoice(Modes):
    def choose(self, trial: Trial) -> Tensor:
        # The far digits of an example's loss are as good as random, and the same at all its positions.
        return (trial.nll.sum(2) * 1e6).long() % len(self.shares)


class RandomCodes(FreeTransformer):
    """Modes whose examples get random codes in training."""

    def __init__(self, config: FreeTransformerConfig) -> None:
        super().__init__(config)
        self.modes = build(model_seed(), "modes", _RandomChoice, config)


class PrefixToken(FreeTransformer):
    """Modes in which a code is a learned token: its vector is added to the embedding of `marker` alone.

    It needs `latent_layer=0`. The marker must stand in every prompt, as the word "assistant" does in a chat.
    """

    def __init__(self, config: FreeTransformerConfig, marker: int) -> None:
        super().__init__(config)
        self.marker = marker

    def embed(self, tokens: Tensor) -> Tensor:
        self.marks = (tokens == self.marker).unsqueeze(2)
        return super().embed(tokens)

    def second_half(self, x: Tensor, codes: Tensor, context: AttentionContext, *_: Any, **__: Any) -> Tensor:
        x = torch.where(repeat_rows(self.marks, len(x) // len(self.marks)), x + self.modes(codes), x)
        for block in self.blocks:
            x = block(x, context, None)
        return x
