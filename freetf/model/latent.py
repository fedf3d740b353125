"""The latent: the binary mapper, its prior, the table of its codes' vectors, and its KL in the loss."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freetf.model import ops
from freetf.model.config import FreeTransformerConfig
from freetf.model.ops.cross_entropy import IGNORE
from freetf.model.positions import PADDING, Spans, repeat_rows
from freetf.model.precision import compute_dtype, widen, without_autocast
from freetf.model.rng import GAIN, normal

# About the RMS that the first half's output has after a few dozen steps. A factorised or tied embedding
# starts far smaller, and a table sized to that is soon drowned.
TABLE_RMS = 0.6
READOUT_GAIN = 0.24  # starts the KL near 0.16 bits at H = 16
# (tokens, table rows) scored at a time in the backward pass: cache-sized on a CPU, chip-filling on a GPU.
CPU_TILE = (512, 2048)
GPU_TILE = (4096, 32768)


class BinaryMapper(nn.Module):
    """The paper's binary mapper: it draws one of 2^H codes for each feature vector, as H independent bits."""

    def __init__(self, latent_bits: int = 16, embedding_dimension: int = 256) -> None:
        super().__init__()
        if latent_bits <= 0 or embedding_dimension <= 0:
            raise ValueError(f"both sizes must be positive, not {latent_bits} and {embedding_dimension}")
        self.latent_bits, self.latent_dim = latent_bits, 2**latent_bits
        self.embedding_dimension = embedding_dimension
        self.logit_projection = nn.Linear(embedding_dimension, latent_bits)

    @property
    def bit_patterns(self) -> Tensor:
        """(2^H, H); column h is bit h. Built on demand, since the model never needs it."""
        return bit_patterns(self.latent_bits, self.logit_projection.weight)

    def bit_logits(self, features: Tensor) -> Tensor:
        """Features (..., E) to logits (..., H), in at least float32."""
        return widen(self.logit_projection(features)).clone()  # FSDP warns of outputs that are views

    def draw(self, logits: Tensor, noise: Tensor | None = None) -> Tensor:
        """Codes (...) for logits (..., H). A bit is set where uniform `noise` is below its probability."""
        return pack_bits((torch.rand_like(logits) if noise is None else noise) < torch.sigmoid(logits))

    def forward(self, features: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor]:
        """Features (B, T, E) or (B, E) to `(one_hot (..., 2^H), logits (..., H))`.

        `one_hot` is exactly zeros and ones, and has the gradient of the codes' distribution.
        """
        logits = self.bit_logits(features)
        codes = pack_bits(logits > 0) if deterministic else self.draw(logits)
        distribution = code_distribution(logits)
        one_hot = torch.zeros_like(distribution).scatter_(-1, codes.unsqueeze(-1), 1.0)
        return (one_hot + (distribution - distribution.detach())).to(features.dtype), logits


def binary_mapper(config: FreeTransformerConfig) -> BinaryMapper:
    """The model's mapper, which starts close to the prior."""
    bits, width = config.latent_bits, config.d_model
    std = (GAIN if config.latent_init == "plain" else READOUT_GAIN) / math.sqrt(width)
    mapper = BinaryMapper(bits, width)
    mapper.logit_projection.weight = nn.Parameter(normal("mapper.logit_projection.weight", std, bits, width))
    nn.init.zeros_(mapper.logit_projection.bias)
    return mapper


class LearnedPrior(nn.Module):
    """A prior that reads its bit logits from the first half's causal output. It starts uniform."""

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
        """A copy with each row `draws` times."""
        spans = self.spans and self.spans.repeat(draws)
        return BitDistributions(repeat_rows(self.posterior, draws), repeat_rows(self.prior, draws), spans)

    def draw(self, noise: Tensor) -> Tensor:
        """Codes (B * draws, T) from q, for noise (B * draws, T, H). A span's first noise decides."""
        own = self.repeat(len(noise) // len(self.posterior))
        codes = pack_bits(noise < torch.sigmoid(own.posterior))
        return codes if own.spans is None else own.spans.from_start(codes)

    def without_encoder(self) -> "BitDistributions":
        """A copy with the prior in the place of the posterior."""
        return replace(self, posterior=torch.zeros_like(self.posterior) if self.prior is None else self.prior)

    def bit_kl(self) -> Tensor:
        """Each bit's KL(q || p) (B, T, H), in nats."""
        if self.prior is None:
            return bit_kl(self.posterior)
        q, p = self.posterior, self.prior
        on, off = (F.logsigmoid(sign * q) - F.logsigmoid(sign * p) for sign in (1, -1))
        return torch.sigmoid(q) * on + torch.sigmoid(-q) * off

    def kl(self) -> Tensor:
        """KL(q || p) (B, T) in nats. A span's positions share its KL evenly, as budgets are per token."""
        return self._shared(self.bit_kl().sum(-1))

    def log_ratio(self, codes: Tensor) -> Tensor:
        """log q(z) / p(z) for codes (B, T), shared likewise."""
        signs = 2 * unpack_bits(codes, self.posterior.shape[-1]) - 1
        q, p = (F.logsigmoid(signs * bits.posterior) for bits in (self, self.without_encoder()))
        return self._shared((q - p).sum(-1))

    def _shared(self, values: Tensor) -> Tensor:
        return values if self.spans is None else values / self.spans.sizes


class LatentTable(nn.Module):
    """The codes' vectors: `one_hot @ weight` with the mapper's gradient, as a lookup in each group's rows."""

    def __init__(self, config: FreeTransformerConfig) -> None:
        super().__init__()
        groups, bits, width = config.latent_groups, config.latent_bits // config.latent_groups, config.d_model
        self.groups, self.group_bits = groups, bits
        if config.latent_init == "plain":
            rows = normal("table.weight", TABLE_RMS / math.sqrt(groups), groups << bits, width)
        elif torch.get_default_device().type == "meta":  # arithmetic there takes seconds to import
            rows = torch.empty(groups << bits, width)
        else:
            # Independent rows would average to nothing under a vague posterior, so each bit gets a direction.
            directions = normal("table.weight", TABLE_RMS / math.sqrt(groups * bits), groups, bits, width)
            rows = ((2 * bit_patterns(bits, directions) - 1) @ directions).flatten(0, 1)
        self.weight = nn.Parameter(rows)
        self.gate = nn.Parameter(torch.zeros(width)) if config.latent_init == "gated" else None

    def forward(self, codes: Tensor, bit_logits: Tensor | None = None) -> Tensor:
        """Codes (...) to vectors (..., d). Given the logits (..., H) they came from, those get a gradient."""
        group = torch.arange(self.groups, device=codes.device)
        within = (codes.unsqueeze(-1) >> group * self.group_bits) & (2**self.group_bits - 1)
        rows = F.embedding(within + (group << self.group_bits), self.weight).sum(-2)
        if bit_logits is not None and bit_logits.requires_grad:
            tables = self.weight.detach().unflatten(0, (self.groups, -1))
            rows = _StraightThrough.apply(rows, bit_logits, tables, compute_dtype(rows))
        return rows if self.gate is None else rows * self.gate


class _StraightThrough(torch.autograd.Function):
    """Passes the rows on unchanged, and gives the logits the gradient of `code_distribution @ table`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, logits: Tensor, tables: Tensor, dtype: torch.dtype) -> Tensor:
        return rows.view_as(rows)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _, logits, tables, ctx.dtype = inputs
        ctx.save_for_backward(logits, tables)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, Tensor, None, None]:
        logits, tables = ctx.saved_tensors
        tokens, tile_rows = GPU_TILE if d_rows.is_cuda else CPU_TILE
        tables = tables.to(ctx.dtype)
        grouped = logits.reshape(-1, len(tables), logits.shape[-1] // len(tables)).transpose(0, 1)
        chunks = zip(
            d_rows.reshape(-1, d_rows.shape[-1]).split(tokens), grouped.split(tokens, 1), strict=True
        )
        d_logits = [_logit_gradient(d.to(ctx.dtype), part, tables, tile_rows) for d, part in chunks]
        return d_rows, torch.cat(d_logits, 1).transpose(0, 1).reshape(logits.shape), None, None


def _logit_gradient(d_rows: Tensor, logits: Tensor, tables: Tensor, tile_rows: int) -> Tensor:
    """sum_c s_c G_c (bit_h(c) - p_h) with s = d_rows @ table.T, for (n, d), (g, n, b) and (g, 2^b, d).

    G is the outer product of the distributions of the low and the high half of the bits. So s, seen as
    (high, low), is contracted with one half's distribution to get the other half's gradient.
    """
    halves = logits.tensor_split([logits.shape[-1] // 2], dim=-1)
    low, high = (code_distribution(half) for half in halves)
    n_low = low.shape[-1]
    step = max(1, tile_rows // n_low)
    by_low, by_high = torch.zeros_like(low), []
    for table, weights in zip(tables.split(step * n_low, 1), high.split(step, 2), strict=True):
        s = ops.matmul(d_rows.expand(len(table), -1, -1), table.mT).unflatten(-1, (-1, n_low))
        by_low = by_low + (weights.to(s.dtype).unsqueeze(-2) @ s).squeeze(-2)
        by_high.append((low.to(s.dtype).unsqueeze(-2) @ s.mT).squeeze(-2))
    masses = (low * by_low, high * torch.cat(by_high, -1))
    gradients = [
        mass @ bit_patterns(half.shape[-1], half) - torch.sigmoid(half) * mass.sum(-1, keepdim=True)
        for half, mass in zip(halves, masses, strict=True)
    ]
    return torch.cat(gradients, -1)


def pack_bits(bits: Tensor) -> Tensor:
    """Bits (..., H) to codes (...): bit h is worth 2^h."""
    return (bits.long() << torch.arange(bits.shape[-1], device=bits.device)).sum(-1)


def unpack_bits(codes: Tensor, n_bits: int) -> Tensor:
    """Codes (...) to int64 bits (..., n_bits)."""
    return (codes.unsqueeze(-1) >> torch.arange(n_bits, device=codes.device)) & 1


def prior_codes(noise: Tensor) -> Tensor:
    """Uniform codes (...) from uniform noise (..., H): the mapper's draw when every logit is zero."""
    return pack_bits(noise < 0.5)


def bit_kl(logits: Tensor) -> Tensor:
    """Each bit's KL from a fair coin, in nats."""
    p = torch.sigmoid(logits)
    return math.log(2) + p * F.logsigmoid(logits) + (1 - p) * F.logsigmoid(-logits)


def bit_patterns(n_bits: int, like: Tensor) -> Tensor:
    """(2^n_bits, n_bits), column h holding bit h of each code, with the type and device of `like`."""
    return unpack_bits(torch.arange(2**n_bits, device=like.device), n_bits).to(like.dtype)


def code_distribution(logits: Tensor) -> Tensor:
    """The probability (..., 2^H) of each code under independent bits with `logits` (..., H)."""
    patterns = bit_patterns(logits.shape[-1], logits)
    with without_autocast(logits):
        return torch.exp(F.logsigmoid(logits) @ patterns.T + F.logsigmoid(-logits) @ (1 - patterns).T)


def charged_positions(targets: Tensor, segments: Tensor | None) -> Tensor:
    """The real positions (B, T) whose segment holds a scored target.

    Their latents could all carry the answer, a prompt's too, so they all pay their KL.
    """
    scored = _segment_sum((targets != IGNORE).long(), segments) > 0
    return scored if segments is None else scored & (segments != PADDING)


def kl_penalty(
    bits: BitDistributions,
    config: FreeTransformerConfig,
    charged: Tensor,
    segments: Tensor | None,
    free_bits: float | None = None,
    budgeted: Tensor | None = None,
    kl_floor: float | None = None,
) -> Tensor:
    """The latents' term of the summed loss: the KL above the budget, and `kl_floor` times the KL below."""
    budget: float | Tensor = config.free_bits if free_bits is None else free_bits
    if budgeted is not None and bits.spans is not None:  # a span has the free bits of its positions together
        share = bits.spans.share(budgeted)
        budget, budgeted = budget * share, share > 0
    floor = config.kl_floor if kl_floor is None else kl_floor
    kl = replace(bits, prior=None if bits.prior is None else bits.prior.detach()).kl()
    penalty = free_bits_kl(kl, charged, segments, budget, config.free_bits_scope, budgeted)
    if floor:
        penalty = floor * torch.where(charged, kl, 0).sum() + (1 - floor) * penalty
    if bits.prior is not None:
        # The budget is the encoder's. The prior always follows it, or samples would get other latents.
        distance = torch.where(charged, replace(bits, posterior=bits.posterior.detach()).kl(), 0).sum()
        penalty = penalty + (distance - distance.detach())
    return penalty


def free_bits_kl(
    kl: Tensor,
    charged: Tensor,
    segments: Tensor | None,
    free_bits: float | Tensor,
    scope: str,
    budgeted: Tensor | None = None,
) -> Tensor:
    """The sum over `charged` positions of the KL (B, T; nats) above the budget.

    Positions that are not `budgeted` (B, T) pay all of theirs, and add nothing to their sequence's budget.
    """
    if budgeted is not None:
        whole = torch.where(charged & ~budgeted, kl, 0).sum()
        return whole + free_bits_kl(kl, charged & budgeted, segments, free_bits, scope)
    excess = torch.where(charged, kl - free_bits * math.log(2), 0)
    judged = excess if scope == "token" else _segment_sum(excess.detach(), segments)
    # Written so that a NaN is kept, for the trainer to see.
    return torch.where(judged <= 0, 0, excess).sum()


def _segment_sum(values: Tensor, segments: Tensor | None) -> Tensor:
    """Replaces each of the values (B, T) by the sum over its segment."""
    if segments is None:
        return values.sum(1, keepdim=True).expand_as(values)
    index = segments - PADDING
    return values.new_zeros(len(values), values.shape[1] + 1).scatter_add(1, index, values).gather(1, index)
