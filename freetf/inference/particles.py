"""A particle filter over the latents, which gives the tightest bound on the likelihood."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from freetf.errors import UserError
from freetf.inference.batches import require_memory, sample_noise
from freetf.model import ops
from freetf.model.cache import KVCache
from freetf.model.latent import IGNORE, BitDistributions, pack_bits
from freetf.model.positions import Positions, find_segments, repeat_rows
from freetf.model.precision import compute_dtype
from freetf.model.transformer import FreeTransformer

# Bytes of keys and values that exist at a time, unless a single row's particles need more.
CPU_CACHE_BYTES, GPU_CACHE_BYTES = 2**27, 2**33

# Reads one position, given its codes (B * K, 1), targets and mask (B, 1), and returns each particle's ce.
Step = Callable[[slice, Tensor, Tensor, Tensor | None, KVCache], Tensor]


@torch.no_grad()
def particle_filter(
    model: FreeTransformer,
    tokens: Tensor,
    targets: Tensor,
    particles: int = 16,
    *,
    mask: Tensor | None = None,
    documents: Tensor | None = None,
    proposal: Literal["posterior", "prior"] = "posterior",
    seed: int = 0,
    indices: Sequence[int] | None = None,
) -> Tensor:
    """Each position's cost (B, T) in nats, in float64. A row's sum estimates -log p(its scored targets).

    exp(-sum) is unbiased for that probability, so in expectation the sum is an upper bound, which tightens
    as `particles` grows. Without a latent it is exact. With FSDP, every rank must give the same arguments.

    Args:
        tokens, targets, mask, documents: (B, T), as for `FreeTransformer.forward`.
        proposal: where the particles' latents come from. The posterior has seen the whole row, so only a
            row's sum has a meaning. With the prior no encoder runs, and each cost is that of its target
            given the text before it.
        seed, indices: a row's noise depends on the seed and its index alone. By default rows count from 0.
    """
    indices = range(len(tokens)) if indices is None else indices
    _check(model, tokens, targets, particles, proposal, indices)
    if not (bits := model.config.latent_bits):
        return model(tokens, targets, mask=mask, documents=documents).ce.double()
    mask = None if mask is None else mask.bool()
    targets = targets if mask is None else torch.where(mask, targets, IGNORE)
    costs = torch.zeros_like(tokens, dtype=torch.float64)
    size = _rows_at_once(model, tokens.shape[1], particles)
    positions = min(size, len(tokens)) * particles * tokens.shape[1]
    require_memory(model, cached=positions // 2)  # only the second half's layers differ between particles
    for rows in (slice(start, start + size) for start in range(0, len(tokens), size)):
        own_mask, own_documents = (None if x is None else x[rows] for x in (mask, documents))
        proposed, step = _prepare(model, tokens[rows], own_mask, own_documents, proposal == "posterior")
        noise = sample_noise(seed, "particles", indices[rows], tokens.shape[1], particles * bits + 1)
        costs[rows] = _filter(step, proposed, targets[rows], own_mask, own_documents, noise.to(tokens.device))
    return costs


class Particles:
    """K weighted latent sequences for each of B rows. In `cache` they are the rows' draws."""

    def __init__(self, cache: KVCache, rows: int, count: int, device: torch.device) -> None:
        self.cache, self.count = cache, count
        # (B, K), normalised
        self.log_weights = torch.full((rows, count), -math.log(count), dtype=torch.float64, device=device)
        self._numbers = torch.arange(rows * count, device=device)
        # (B * K, slots): the particle that computed each cached position.
        self._authors = self._numbers.unsqueeze(1).repeat(1, cache.capacity)

    def weigh(self, log_factors: Tensor) -> Tensor:
        """Multiplies the weights by factors (B, K), and returns the log of their weighted mean, (B,)."""
        weighed = self.log_weights + log_factors
        log_mean = weighed.logsumexp(1, keepdim=True)
        self.log_weights = weighed - log_mean
        return log_mean.squeeze(1)

    def resample(self, noise: Tensor, allowed: Tensor | None = None) -> None:
        """Resamples systematically, by uniform noise (B,), each row with under K / 2 effective particles.

        Rows that are not `allowed` (B,) stay as they are.
        """
        weights = self.log_weights.exp()
        due = weights.square().sum(1, keepdim=True) > 2 / self.count
        due = due if allowed is None else due & allowed.unsqueeze(1)
        if not due.any():
            return
        edges = weights.cumsum(1)
        edges = (edges / edges[:, -1:] * self.count + noise.unsqueeze(1)).floor()
        children = edges.diff(dim=1, prepend=torch.zeros_like(edges[:, :1]))
        children = torch.where(due, children, 1).long().flatten()
        # Survivors stay where they are, and their further children replace the particles that have none.
        # Both lists go row by row, and each row has as many of the one as of the other.
        self._copy(self._numbers.repeat_interleave((children - 1).clamp(min=0)), self._numbers[children == 0])
        self.log_weights = torch.where(due, -math.log(self.count), self.log_weights)

    def _copy(self, parents: Tensor, replaced: Tensor) -> None:
        """Particles soon descend from one ancestor, so only the few positions since that one are copied."""
        if self.cache.codes is not None:
            self.cache.codes[replaced] = self.cache.codes[parents]
        authors = self._authors[:, : self.cache.length]
        pair, slot = (authors[parents] != authors[replaced]).nonzero(as_tuple=True)
        source, target = parents[pair], replaced[pair]
        authors[target, slot] = authors[source, slot]
        # The first half's layers, if the cache has them, hold a row and not a particle in each place.
        stores = [x for both in self.cache.layers.values() for x in both if len(x) == len(self._numbers)]
        heads = torch.arange(stores[0].shape[1], device=slot.device)
        read, written = (
            ((x.unsqueeze(1) * len(heads) + heads) * self.cache.capacity + slot.unsqueeze(1)).flatten()
            for x in (source, target)
        )
        for vectors in (store.view(-1, store.shape[3]) for store in stores):
            vectors.index_copy_(0, written, vectors.index_select(0, read))  # twice as fast as indexing


def _prepare(
    model: FreeTransformer, tokens: Tensor, mask: Tensor | None, documents: Tensor | None, encode: bool
) -> tuple[BitDistributions, Step]:
    """The proposal with its prior, and the Step. This does the work that all particles share."""
    # The two halves would bypass a subclass's changes, or FSDP's hooks.
    if type(model).forward is not FreeTransformer.forward or hasattr(model, "unshard"):

        def whole(at: slice, codes: Tensor, targets: Tensor, real: Tensor | None, cache: KVCache) -> Tensor:
            draws = len(codes) // len(tokens)
            return model(tokens[:, at], targets, codes=codes, mask=real, cache=cache, draws=draws).ce

        bits = model(tokens, mask=mask, documents=documents, last=1).distributions
        return bits if encode else bits.without_encoder(), whole

    x = model.embed(tokens)
    positions = Positions(model.config, x, mask, documents, None)
    x = model.first_half(x, positions.decoder())

    def half(at: slice, codes: Tensor, targets: Tensor, real: Tensor | None, cache: KVCache) -> Tensor:
        draws = len(codes) // len(tokens)
        here = Positions(model.config, x[:, at], real, None, cache)
        if real is None:  # all rows stand at one position, and a rotation for each particle is slow
            here.cos, here.sin = here.cos[:1], here.sin[:1]
        hidden = model.second_half(repeat_rows(x[:, at], draws), codes, here.decoder(draws), None, here.spans)
        return ops.linear_cross_entropy(*model.head_factors(hidden), repeat_rows(targets, draws), False)[1]

    return model.distributions(x, positions, "encoder" if encode else "prior"), half


def _filter(
    step: Step,
    proposed: BitDistributions,
    targets: Tensor,
    mask: Tensor | None,
    documents: Tensor | None,
    noise: Tensor,
) -> Tensor:
    """Costs (B, T). `noise` (B, T, K * H + 1) has a number for each particle's bits, and one to resample."""
    rows, length, bits = proposed.posterior.shape
    codes, log_ratios = _propose(proposed, noise[..., :-1].unflatten(2, (-1, bits)))
    relevant = _relevant(targets, find_segments(mask, documents))
    log_ratios = torch.where(relevant.unsqueeze(2), log_ratios, 0)
    if documents is not None and mask is None:
        mask = torch.ones_like(relevant)  # only with a mask does attention heed `cache.real`

    # Within a span the weights have paid for the whole latent, and not yet seen all that it is good for.
    ends = None if proposed.spans is None else proposed.spans.opens.roll(-1, 1)

    cache, costs = KVCache(length), torch.zeros_like(targets, dtype=torch.float64)
    particles = Particles(cache, rows, codes.shape[2], targets.device)
    for t in range(int(_relevant(targets, None).sum(1).max())):
        at = slice(t, t + 1)
        if documents is not None and t:  # a new document hides all that came before it
            cache.real &= documents[:, at] == documents[:, t - 1 : t]
        ce = step(
            at, codes[:, t].reshape(-1, 1), targets[:, at], None if mask is None else mask[:, at], cache
        )
        costs[:, t] = -particles.weigh(log_ratios[:, t] - ce.view(rows, -1))
        particles.resample(noise[:, t, -1], None if ends is None else ends[:, t])
    return torch.where(relevant, costs, 0)


def _propose(bits: BitDistributions, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Codes z (B, T, K) drawn from q with noise (B, T, K, H), and log p(z) / q(z) where each is drawn."""
    q, p = bits.posterior.unsqueeze(2), bits.without_encoder().posterior.unsqueeze(2)
    on = noise < torch.sigmoid(q)
    if_on, if_off = (F.logsigmoid(sign * p) - F.logsigmoid(sign * q) for sign in (1, -1))
    codes, log_ratios = pack_bits(on), torch.where(on, if_on, if_off).sum(3).double()
    if bits.spans is None:
        return codes, log_ratios
    return bits.spans.from_start(codes), torch.where(bits.spans.opens.unsqueeze(2), log_ratios, 0)


def _relevant(targets: Tensor, segments: Tensor | None) -> Tensor:
    """The positions (B, T) whose latent reaches a scored target: a later one, in their own document.

    The others' factors p / q have the mean 1, and would only add noise.
    """
    scored = targets != IGNORE
    if segments is None:
        return scored.flip(1).cumsum(1).flip(1) > 0
    never = segments.shape[1]
    next_scored_segment = torch.where(scored, segments, never).flip(1).cummin(1).values.flip(1)
    return next_scored_segment == segments


def _rows_at_once(model: FreeTransformer, length: int, particles: int) -> int:
    """The number of rows whose particles' keys and values fit the budget."""
    c = model.config
    numbers = 2 * (c.n_layers - c.first_half_layers) * c.kv_heads * c.head_size * length * particles
    budget = GPU_CACHE_BYTES if model.device.type == "cuda" else CPU_CACHE_BYTES
    return max(1, budget // (numbers * compute_dtype(model.norm.weight).itemsize))


def _check(
    model: FreeTransformer,
    tokens: Tensor,
    targets: Tensor,
    particles: int,
    proposal: str,
    indices: Sequence[int],
) -> None:
    if not isinstance(particles, int) or particles < 1:
        raise UserError(f"particles must be a whole number from 1 on, not {particles!r}.")
    if model.config.has_modes:
        raise UserError("modes need no particle filter: with targets, the output's ce + kl is exact.")
    if proposal not in ("posterior", "prior"):
        raise UserError(f"proposal must be posterior or prior, not {proposal!r}.")
    model._check(tokens, targets, None, None, 1)
    if len(indices) != len(tokens):
        raise UserError(f"there are {len(indices)} indices for {len(tokens)} rows: give one for each.")
