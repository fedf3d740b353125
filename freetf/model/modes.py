"""Modes: a few codes, one for a whole example, whose posterior is exact because every code is tried."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freetf.model.config import FreeTransformerConfig
from freetf.model.precision import widen
from freetf.model.rng import normal

VECTOR_RMS = 0.02  # at first, as a share of the stream's
# How many steps the running means remember. Advantages change with every update, and shares slowly.
ADVANTAGE_STEPS, CENTROID_STEPS, SHARE_STEPS = 8, 25, 50
# For so many steps the codes are pushed to even shares. Left free, one would settle on some outliers, or two
# would share a kind of answer while a third holds two kinds.
EVEN_STEPS = 48
PUSH = 0.15  # in standard deviations, for each step in which a code has won nothing
SHARE_FLOOR = 0.25  # of an even share: a code that wins less gets a bonus
BONUS = 10.0  # in standard deviations, for a share that is e times below the floor
OUTLIER = 4.0  # standard deviations, at which an advantage is cut off
# While the vectors train alone, they see so many of an example's scored tokens. An answer's kind is decided
# there. Later tokens follow from earlier ones, and would have the codes sort by topic.
OPENING = 12
N_SUMS = 7  # rows of `Modes.sums` before those of the centroids


@dataclass
class Trial:
    """How every code did on a batch. Each position holds the figures of its example."""

    ce: Tensor  # (B, T, K), the position's own cross-entropy under each code
    nll: Tensor  # (B, T, K), the example's
    opening: Tensor  # (B, T, K), the example's with its i-th scored token weighted by 1 / i
    tokens: Tensor  # (B, T, 1), the example's scored tokens, at least 1
    weight: Tensor  # (B, T, 1); the scored positions of an example share a weight of 1

    @classmethod
    def of(cls, ce: Tensor, scored: Tensor, segments: Tensor | None) -> "Trial":
        """From cross-entropies (B, T, K), the positions (B, T) with a target, and their examples' numbers."""
        index = torch.zeros_like(scored, dtype=torch.long) if segments is None else segments.clamp(min=0)
        count = scored.cumsum(1)
        earlier = torch.where(scored, count - 1, scored.shape[1])
        first = earlier.scatter_reduce(1, index, earlier, "amin", include_self=False).gather(1, index)
        rank = (count - first).clamp(min=1).unsqueeze(2)
        values = torch.cat((ce, ce / rank, scored.unsqueeze(2)), 2).double()  # codes differ by little
        index = index.unsqueeze(2).expand_as(values)
        sums = torch.zeros_like(values).scatter_add(1, index, values).gather(1, index)
        nll, opening, tokens = sums.split(ce.shape[2], 2)
        tokens = tokens.clamp(min=1)
        return cls(ce, nll, opening, tokens, scored.unsqueeze(2) / tokens)

    @property
    def advantage(self) -> Tensor:
        """By how many nats each code (B, T, K) beats the codes' mean on the example's opening."""
        return self.opening.mean(2, keepdim=True) - self.opening


class Modes(nn.Module):
    """The codes' vectors, their prior, and the running means that keep every code in use.

    The buffers change only in `update`, so all ranks and micro-batches of a step see the same ones.
    """

    scale: Tensor  # the stream's typical RMS, which is the unit of `weight`
    shares: Tensor  # (K,) of the examples that each code wins: the prior
    lengths: Tensor  # (K,) scored tokens in the examples that it wins
    measured: Tensor  # (K,) how many examples `lengths` remembers
    advantage: Tensor  # (K,) its mean advantage
    variance: Tensor  # (K,) of its advantage
    centroids: Tensor  # (K, K) the mean z-scores of the examples that it wins
    wins: Tensor  # (K,) how many examples `centroids` remembers
    usage: Tensor  # (K,) its mean probability in the posterior
    updates: Tensor

    def __init__(self, config: FreeTransformerConfig) -> None:
        super().__init__()
        k = config.n_codes
        self.weight = nn.Parameter(normal("modes.weight", VECTOR_RMS, k, config.d_model))
        self.register_buffer("scale", torch.full((1,), 0.01))
        for name in ("shares", "usage"):
            self.register_buffer(name, torch.full((k,), 1 / k))
        for name in ("lengths", "measured", "advantage", "variance", "wins"):
            self.register_buffer(name, torch.zeros(k))
        self.register_buffer("centroids", torch.zeros(k, k))
        self.register_buffer("updates", torch.zeros(1))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps the buffers out of a cast to 16 bits, which would round the prior and stall the means."""
        before = dict(self.named_buffers())
        super()._apply(fn, recurse)
        for name, cast in list(self.named_buffers()):
            if cast.itemsize < 4:
                setattr(self, name, before[name].to(cast.device))
        return self

    def vectors(self, strength: float = 1.0) -> Tensor:
        """What each code (K, d) adds to the stream. `strength` scales its distance from the codes' mean."""
        vectors = widen(self.weight) * self.scale
        return vectors if strength == 1 else torch.lerp(vectors.mean(0), vectors, strength)

    def forward(self, codes: Tensor, strength: float = 1.0) -> Tensor:
        """Codes (...) to vectors (..., d)."""
        return F.embedding(codes, self.vectors(strength))

    def draw(self, uniform: Tensor) -> Tensor:
        """Codes (...) from the prior, for uniform numbers (...)."""
        return (uniform.unsqueeze(-1) >= self.log_prior().exp().cumsum(0)[:-1].to(uniform.device)).sum(-1)

    def log_prior(self) -> Tensor:
        """The shares' logarithms (K,), in float64 and normalised again."""
        return self.shares.double().log().log_softmax(0)

    def posterior(self, trial: Trial) -> tuple[Tensor, Tensor]:
        """Each code's probability (B, T, K) given the example, and the example's KL (B, T) from the prior."""
        log_q = (self.log_prior() - trial.nll).log_softmax(2)
        return log_q.exp(), (log_q.exp() * (log_q - self.log_prior())).sum(2)

    def choose(self, trial: Trial) -> Tensor:
        """The codes (B, T) to train: each example's best, by how far it does better than it usually does.

        By likelihood alone, the code that learns first would win everywhere. Even shares cut a common kind
        of answer in two, so after the first steps the borders lie halfway between centroids, as in k-means.
        """
        relative = self.shares * len(self.shares)
        push = PUSH * self.updates * (1 - relative)
        offset = torch.where(self.updates < EVEN_STEPS, push, -self.centroids.mean(0))
        bonus = BONUS * (SHARE_FLOOR / relative).log().clamp(min=0)
        return (self._z_scores(trial) + offset + bonus).argmax(2)

    def _z_scores(self, trial: Trial) -> Tensor:
        """The advantages (B, T, K) in standard deviations from their running means."""
        deviations = (trial.advantage - self.advantage) / self.variance.clamp(min=1e-20).sqrt()
        return deviations.clamp(-OUTLIER, OUTLIER)

    def sums(self, trial: Trial, codes: Tensor, x: Tensor) -> Tensor:
        """What `update` needs of a batch with the stream `x`: sums (N_SUMS + K, K) over its examples."""
        won, probs = F.one_hot(codes, len(self.shares)), self.posterior(trial)[0]
        # Logarithms, since a pretrained model's stream is far larger at a few tokens than at the rest.
        log_rms = widen(x.detach()).square().mean(2, keepdim=True).clamp(min=1e-20).log() / 2
        rows = (
            won,
            won * trial.tokens,
            trial.advantage,
            (trial.advantage - self.advantage).square(),
            log_rms.expand_as(won),
            probs,
            probs.xlogy(probs / self.usage.clamp(min=1e-20)),
            *(won.unsqueeze(3) * self._z_scores(trial).unsqueeze(2)).unbind(2),
        )
        return (torch.stack(rows) * trial.weight).sum((1, 2))

    @staticmethod
    def information(sums: Tensor) -> Tensor:
        """The nats (1,) that the codes hold of the examples in `sums`: their posteriors' KL from the mean."""
        return sums[N_SUMS - 1].sum(0, keepdim=True) / sums[0].sum().clamp(min=1)

    @torch.no_grad()
    def update(self, sums: Tensor, whole: bool = True) -> None:
        """Moves the running means once for a step, by the total of all its passes' `Output.code_sums`.

        Examples that were not read `whole` say nothing of the lengths.
        """
        k, sums = len(self.shares), sums.to(self.shares.dtype)
        wins, tokens, examples = sums[0], sums[1], sums[0].sum()
        won, _, advantage, variance, log_rms, probs, _ = sums[:N_SUMS] / examples.clamp(min=1)
        live = (examples > 0).to(sums.dtype)
        self.updates += live
        fast, slow = (live / self.updates.clamp(1, steps) for steps in (ADVANTAGE_STEPS, SHARE_STEPS))
        self.scale.lerp_(log_rms[:1].exp(), slow)
        self.advantage.lerp_(advantage, fast)
        self.variance.lerp_(variance, fast)
        # The even start counts as k steps, so that no share is 0.
        rate = live / (self.updates + k).clamp(max=SHARE_STEPS)
        self.shares.lerp_(won, rate).clamp_(min=1e-6)
        self.usage.lerp_(probs, rate)
        # Two more in the count keep a rare code's centroid from jumping to a single example.
        counts = self.wins.mul_(1 - 1 / CENTROID_STEPS).add_(wins) + 2
        self.centroids += (sums[N_SUMS:] - wins.unsqueeze(1) * self.centroids) / counts.unsqueeze(1)
        if whole:
            self.measured.mul_(1 - 1 / SHARE_STEPS).add_(wins)
            self.lengths += (tokens - wins * self.lengths) / self.measured.clamp(min=1e-6)
