"""The prior over a latent's bits, and how far the encoder's posterior is from it."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freetf.model import ops
from freetf.model.config import FreeTransformerConfig
from freetf.model.context import repeat_rows
from freetf.model.latent import bit_kl, pack_bits, unpack_bits
from freetf.model.precision import widen
from freetf.model.spans import Spans


class LearnedPrior(nn.Module):
    """Reads bit logits from the first half's output, which is causal. It starts uniform."""

    def __init__(self, config: FreeTransformerConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.zeros(config.latent_bits, config.d_model))
        self.bias = nn.Parameter(torch.zeros(config.latent_bits))

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, d) to logits (B, T, H), in at least float32."""
        return widen(F.linear(ops.rms_norm(x, x.new_ones(x.shape[2]), self.eps), self.weight, self.bias))


@dataclass
class BitDistributions:
    """The posterior q and the prior p of each position's bits. A span's positions all hold the span's."""

    posterior: Tensor  # logits (B, T, H)
    prior: Tensor | None  # likewise; None if it is uniform
    spans: Spans | None  # None if each position has a latent of its own

    def repeat(self, draws: int) -> "BitDistributions":
        """With each row `draws` times."""
        spans = self.spans and self.spans.repeat(draws)
        return BitDistributions(repeat_rows(self.posterior, draws), repeat_rows(self.prior, draws), spans)

    def draw(self, noise: Tensor) -> Tensor:
        """Codes (B * draws, T) from q, for noise (B * draws, T, H). A span's first noise decides."""
        own = self.repeat(len(noise) // len(self.posterior))
        codes = pack_bits(noise < torch.sigmoid(own.posterior))
        return codes if own.spans is None else own.spans.from_start(codes)

    def without_encoder(self) -> "BitDistributions":
        """With p in the place of q."""
        return replace(self, posterior=torch.zeros_like(self.posterior) if self.prior is None else self.prior)

    def bit_kl(self) -> Tensor:
        """Each bit's KL(q || p) (B, T, H), in nats."""
        if self.prior is None:
            return bit_kl(self.posterior)
        q, p = self.posterior, self.prior
        on, off = (F.logsigmoid(sign * q) - F.logsigmoid(sign * p) for sign in (1, -1))
        return torch.sigmoid(q) * on + torch.sigmoid(-q) * off

    def kl(self) -> Tensor:
        """(B, T) in nats. A span's is shared evenly by its positions, so a budget per token still applies."""
        return self._shared(self.bit_kl().sum(-1))

    def log_ratio(self, codes: Tensor) -> Tensor:
        """log q(z) / p(z) for codes (B, T), shared likewise."""
        signs = 2 * unpack_bits(codes, self.posterior.shape[-1]) - 1
        q, p = (F.logsigmoid(signs * bits.posterior) for bits in (self, self.without_encoder()))
        return self._shared((q - p).sum(-1))

    def _shared(self, values: Tensor) -> Tensor:
        return values if self.spans is None else values / self.spans.sizes
