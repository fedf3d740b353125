"""The weights of a particle filter, and the resampling of its cache."""

import math

import torch
from torch import Tensor

from freetf.model.cache import KVCache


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
