"""The latent's part of the loss: the KL above the free bits, and the positions that pay it."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from freetf.model.config import FreeTransformerConfig
from freetf.model.context import PADDING
from freetf.model.latent import BitDistributions
from freetf.model.ops.cross_entropy import IGNORE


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
