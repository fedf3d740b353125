"""The likelihood of a continuation after a context, with the encoder never reading the answer for free."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from freetf.errors import UserError
from freetf.inference.batches import align_noise, left_pad, prior_inputs, require_memory
from freetf.inference.particles import Particles, particle_filter
from freetf.model.cache import KVCache
from freetf.model.latent import IGNORE
from freetf.model.precision import widen
from freetf.model.rng import stream_key, uniform
from freetf.model.transformer import FreeTransformer

Ids = tuple[int, ...]
Pair = tuple[Sequence[int], Sequence[int]]  # a context and its continuation
T = TypeVar("T")

DRAWS_PER_ROW = 4  # with more draws than this, a pass takes fewer rows


class Score(NamedTuple):
    log_probability: float  # nats, of the whole continuation
    is_greedy: bool  # whether each token is the likeliest one, with the draws averaged


@dataclass
class ContinuationScorer:
    """A scorer of pairs of token ids. Latents depend only on the seed, context, draw and position.

    A model with modes draws nothing: its "draws" are all of its codes, weighted by the prior, which is exact.
    """

    model: FreeTransformer
    draws: int = 1  # latent sequences to average over
    batch_size: int = 8  # rows in one pass
    seed: int = 0
    particles: int = 0  # in place of `draws`: so many draws, which are resampled along a continuation
    max_length: int | None = None  # tokens to read at once, if fewer than the model's max_seq_len

    def __post_init__(self) -> None:
        sizes = {"draws": self.draws, "the batch size": self.batch_size, "max_length": self.max_length}
        for name, value in sizes.items():
            if value is not None and value < 1:
                raise UserError(f"{name} must be at least 1, not {value}.")
        if self.particles < 0:
            raise UserError(f"particles must be 0 or more, not {self.particles}.")
        if self.particles and self.draws > 1:
            raise UserError("particles take the place of draws: give only one of the two.")
        config = self.model.config
        if config.has_modes and (self.particles or self.draws > 1):
            raise UserError("a model with modes is scored exactly: leave out draws and particles.")
        self.window = min(self.max_length or config.max_seq_len, config.max_seq_len)
        self._draws = (self.particles or self.draws) if config.has_encoder else config.n_codes or 1
        self._rows = max(1, min(self.batch_size, DRAWS_PER_ROW * self.batch_size // self._draws))

    @torch.no_grad()
    def scores(self, pairs: Sequence[Pair], on_batch: Callable[[float], object] | None = None) -> list[Score]:
        """Each continuation's probability, averaged over the draws, as generation would give it.

        The encoder reads the context alone, and the prior gives the continuation's latents. A context that
        is too long loses its start, alike for all its continuations. `on_batch` gets the share just done.
        """
        pieces = self._fit(pairs)
        choices: dict[Ids, set[Ids]] = defaultdict(set)
        for _, context, continuation in pieces:
            choices[context].add(continuation)
        found: dict[tuple[Ids, Ids], Score] = {}
        for contexts in _longest_first(list(choices), len, self._rows):
            found.update(self._score_choices({context: sorted(choices[context]) for context in contexts}))
            if on_batch:
                on_batch(len(contexts) / len(choices))
        totals = [Score(0.0, True)] * len(pairs)
        for index, context, continuation in pieces:
            (total, greedy), piece = totals[index], found[context, continuation]
            totals[index] = Score(total + piece.log_probability, greedy and piece.is_greedy)
        return totals

    @torch.no_grad()
    def bounds(self, pairs: Sequence[Pair], on_batch: Callable[[float], object] | None = None) -> list[float]:
        """Lower bounds on the log-probabilities, in nats; exact without an encoder.

        The encoder reads the continuation too, and is charged for it: by the particle filter's weights, or
        without `particles` by the whole KL. Over a long text this is tighter than `scores`.
        """
        pieces, totals = self._fit(pairs), [0.0] * len(pairs)
        filtered = bool(self.particles and self.model.config.has_encoder)
        size = self.batch_size if filtered else self._rows  # the filter minds its own memory
        for batch in _longest_first(pieces, lambda piece: len(piece[1]) + len(piece[2]), size):
            costs = self._costs([piece[1:] for piece in batch], filtered)
            for (index, _, _), cost in zip(batch, costs.tolist(), strict=True):
                totals[index] -= cost
            if on_batch:
                on_batch(len(batch) / len(pieces))
        return totals

    def _costs(self, batch: list[tuple[Ids, Ids]], filtered: bool) -> Tensor:
        """Each continuation's cost (B,) in nats: the particle filter's, or else the negative ELBO."""
        model, draws = self.model, self._draws
        texts = [(context + continuation)[:-1] for context, continuation in batch]
        targets = _right_pad([(IGNORE,) * (len(context) - 1) + ids for context, ids in batch], model.device)
        tokens = _right_pad(texts, model.device)
        mask = None if (tokens != IGNORE).all() else tokens != IGNORE
        tokens, width = tokens.clamp(min=0), tokens.shape[1]
        if filtered:
            keys = [stream_key(text) for text in texts]
            costs = particle_filter(model, tokens, targets, draws, mask=mask, seed=self.seed, indices=keys)
            return costs.sum(1)
        require_memory(model, read=tokens.numel() * draws, masked=0 if mask is None else width)
        if model.config.has_modes:  # its posterior is exact, and so is its ELBO
            out = model(tokens, targets, mask=mask)
        else:
            noise = self._noise(texts, width).to(model.device)
            out = model(tokens, targets, mask=mask, noise=noise, draws=draws)
        return (out.ce + out.kl * out.charged).sum(1, dtype=torch.float64).view(len(batch), -1).mean(1)

    def _fit(self, pairs: Sequence[Pair]) -> list[tuple[int, Ids, Ids]]:
        """The pairs as pieces (pair's index, context, continuation) that fit the model; scores add up."""
        window, vocab_size = self.window, self.model.config.vocab_size
        pieces, longest = [], defaultdict[Ids, int](int)
        for index, (context, continuation) in enumerate(pairs):
            if len(context) == 0:
                raise UserError("a context is empty: start it with the end-of-text marker.")
            whole = (*context, *continuation)
            if min(whole) < 0 or max(whole) >= vocab_size:
                raise UserError(f"a token id is outside 0 to {vocab_size - 1}: use the model's tokenizer.")
            step = window if len(continuation) <= window else (window + 1) // 2
            for start in range(len(context), len(whole), step):
                before, piece = whole[max(0, start - window) : start], whole[start : start + step]
                pieces.append((index, before, piece))
                longest[before] = max(longest[before], len(piece))
        # The last token is only a target, so a window has room for one more.
        return [(index, before[-(window + 1 - longest[before]) :], ids) for index, before, ids in pieces]

    def _score_choices(self, choices: dict[Ids, list[Ids]]) -> Iterator[tuple[tuple[Ids, Ids], Score]]:
        """Reads each context once, and then its continuations from the cache."""
        contexts, draws = list(choices), self._draws
        tokens, mask = left_pad(contexts, self.model.device)
        width = tokens.shape[1]
        ahead = max(len(ids) for group in choices.values() for ids in group) - 1
        copies = len(contexts) * draws  # the draws share the first half of the layers
        cached = copies * (width + ahead) // 2 if ahead else 0
        require_memory(self.model, copies * width, cached, copies, 0 if mask is None else width)
        lengths = [len(context) for context in contexts for _ in range(draws)]
        noise = align_noise(self._noise(contexts, width + ahead), lengths, width + ahead).to(tokens.device)
        cache = KVCache(width + ahead) if ahead else None
        latents = self._latents(noise[:, :width], prompt=True)
        out = self.model(tokens, mask=mask, cache=cache, draws=draws, last=1, **latents)
        first = _log_softmax(out.logits, draws)
        later = noise[:, width:].unflatten(0, (len(contexts), draws))

        todo = [(row, ids) for row, context in enumerate(contexts) for ids in choices[context]]
        # One-token continuations need no second pass, so they are kept apart.
        for group in ([t for t in todo if len(t[1]) > 1], [t for t in todo if len(t[1]) == 1]):
            for batch in _longest_first(group, lambda item: len(item[1]), self._rows):
                rows = tokens.new_tensor([row for row, _ in batch])
                targets = _right_pad([ids for _, ids in batch], tokens.device)
                own_cache = cache.select(rows) if cache and targets.shape[1] > 1 else KVCache(0)
                keys = [stream_key(self.seed, "resampling", contexts[row]) for row, _ in batch]
                scores = self._score(first[rows], targets, later[rows].flatten(0, 1), own_cache, keys)
                for (row, ids), score in zip(batch, scores, strict=True):
                    yield (contexts[row], ids), score

    def _score(
        self, log_p: Tensor, targets: Tensor, noise: Tensor, cache: KVCache, keys: list[int]
    ) -> list[Score]:
        """Scores targets (B, T) a token at a time, from the first one's log_p (B, draws, 1, vocab).

        The draws are particles whose proposal is the prior, so each step gives a whole distribution,
        whatever tokens follow. Plain draws are never resampled, so one pass reads all their tokens.
        """
        rows, length = targets.shape
        resampled = self.particles and self._draws > 1
        particles = Particles(cache, rows, self._draws, targets.device)
        if self.model.config.has_modes:
            particles.log_weights = self.model.modes.log_prior().expand(rows, -1)
        offsets = uniform(keys, length, 1).to(targets.device)
        total, greedy = targets.new_zeros(rows, dtype=torch.float64), targets.new_ones(rows, dtype=torch.bool)
        for t, ids in enumerate(targets.unbind(1)):
            if not log_p.shape[2]:
                if resampled:
                    particles.resample(offsets[:, t, 0])
                at = slice(t - 1, t if resampled else length - 1)
                latents = self._latents(noise[:, at], prompt=False)
                # No real token attends to the padding, which is on the right.
                out = self.model(targets[:, at].clamp(min=0), cache=cache, draws=self._draws, **latents)
                log_p = _log_softmax(out.logits, self._draws)
            here, log_p = log_p[:, :, 0], log_p[:, :, 1:]
            # Each draw counts by how well it explains the continuation so far.
            mixture = here[:, 0]
            if self._draws > 1:
                mixture = (here + particles.log_weights.to(here.dtype).unsqueeze(2)).logsumexp(1)
            greedy &= (mixture.argmax(1) == ids) | (ids == IGNORE)
            picked = here[torch.arange(rows), :, ids.clamp(min=0)]
            total += torch.where(ids == IGNORE, 0, particles.weigh(picked))
        return [Score(*values) for values in zip(total.tolist(), greedy.tolist(), strict=True)]

    def _latents(self, noise: Tensor, prompt: bool) -> dict[str, Any]:
        """`forward`'s arguments for the draws of `noise` (B * draws, T, H), in a prompt or after it."""
        if self.model.config.has_modes:
            codes = torch.arange(len(noise), device=noise.device) % self._draws
            return {"codes": codes.unsqueeze(1).expand(noise.shape[:2])}
        return {"noise": noise, "draw_from": "prompt"} if prompt else prior_inputs(self.model.config, noise)

    def _noise(self, texts: Sequence[Ids], length: int) -> Tensor:
        """The latent noise (texts * draws, length, H) of the positions from each text's start."""
        names = [stream_key(self.seed, "context", text) for text in texts]
        keys = [stream_key(name, draw) for name in names for draw in range(self._draws)]
        return uniform(keys, length, self.model.config.latent_bits)


def _longest_first(items: list[T], length: Callable[[T], int], size: int) -> list[list[T]]:
    """Batches with little padding. The first is the largest, so that a lack of memory shows at once."""
    ordered = sorted(items, key=length, reverse=True)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def _log_softmax(logits: Tensor, draws: int) -> Tensor:
    """Logits (B * draws, T, vocab) to log-probabilities (B, draws, T, vocab)."""
    return torch.log_softmax(widen(logits), -1).unflatten(0, (-1, draws))


def _right_pad(rows: Sequence[Ids], device: torch.device) -> Tensor:
    """The rows as (B, longest), filled up with IGNORE."""
    longest = max(map(len, rows))
    return torch.tensor([row + (IGNORE,) * (longest - len(row)) for row in rows], device=device)
