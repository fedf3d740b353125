"""How likely a continuation is after a context, with the encoder never reading the answer for free."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from freetf.errors import UserError
from freetf.inference.batches import align_noise, left_pad, prior_inputs, prompt_inputs, require_room
from freetf.inference.particles import Particles, particle_filter
from freetf.model.cache import KVCache
from freetf.model.losses import IGNORE
from freetf.model.noise import stream_key, uniform
from freetf.model.precision import widen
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
    """Scores pairs of token ids. Latents depend only on the seed, the context, the draw and the position."""

    model: FreeTransformer
    draws: int = 1
    batch_size: int = 8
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
        self.window = min(self.max_length or self.model.config.max_seq_len, self.model.config.max_seq_len)
        self._draws = (self.particles or self.draws) if self.model.config.latent_bits else 1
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
        """Lower bounds on the log-probabilities, in nats; exact without a latent.

        The encoder reads the continuation too, and is charged for it: by the particle filter's weights, or
        without `particles` by the whole KL. Over a long text this is tighter than `scores`.
        """
        pieces, totals = self._fit(pairs), [0.0] * len(pairs)
        filtered = self.particles and self.model.config.latent_bits
        size = self.batch_size if filtered else self._rows  # the filter minds its own memory
        for batch in _longest_first(pieces, lambda piece: len(piece[1]) + len(piece[2]), size):
            costs = (self._filtered_costs if filtered else self._elbo_costs)([piece[1:] for piece in batch])
            for (index, _, _), cost in zip(batch, costs.tolist(), strict=True):
                totals[index] -= cost
            if on_batch:
                on_batch(len(batch) / len(pieces))
        return totals

    def _elbo_costs(self, batch: list[tuple[Ids, Ids]]) -> Tensor:
        texts = [(context + continuation)[:-1] for context, continuation in batch]
        tokens, mask = left_pad(texts, self.model.device)
        width = tokens.shape[1]
        require_room(self.model, read=tokens.numel() * self._draws, masked=width * (mask is not None))
        targets = tokens.new_tensor([(IGNORE,) * (width - len(ids)) + ids for _, ids in batch])
        out = self.model(tokens, targets, mask=mask, noise=self._noise(texts, 0), draws=self._draws)
        return (out.ce + out.kl * out.charged).sum(1, dtype=torch.float64).view(len(batch), -1).mean(1)

    def _filtered_costs(self, batch: list[tuple[Ids, Ids]]) -> Tensor:
        """The padding is on the right, since the filter's noise goes by the column."""

        def padded(rows: list[Ids]) -> Tensor:
            tensors = [torch.tensor(row, device=self.model.device) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=IGNORE)

        texts = [(context + continuation)[:-1] for context, continuation in batch]
        tokens, targets = padded(texts), padded([(IGNORE,) * (len(c) - 1) + ids for c, ids in batch])
        mask, names = tokens != IGNORE, [stream_key(text) for text in texts]
        options: dict[str, Any] = {"mask": None if mask.all() else mask, "seed": self.seed, "indices": names}
        return particle_filter(self.model, tokens.clamp(min=0), targets, self.particles, **options).sum(1)

    def _fit(self, pairs: Sequence[Pair]) -> list[tuple[int, Ids, Ids]]:
        """(pair's index, context, continuation) pieces that fit the model, and whose scores add up."""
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
        cached = copies * (width + ahead) // 2 * bool(ahead)
        require_room(self.model, copies * width, cached, copies, width * (mask is not None))
        noise, cache = self._noise(contexts, ahead), KVCache(width + ahead) if ahead else None
        latents = prompt_inputs(self.model.config, noise[:, :width])
        out = self.model(tokens, mask=mask, cache=cache, draws=draws, last=1, **latents)
        first = _log_softmax(out.logits, draws)
        later = noise[:, width:].unflatten(0, (len(contexts), draws))

        todo = [(row, ids) for row, context in enumerate(contexts) for ids in choices[context]]
        # One-token continuations need no second pass, so they are kept apart.
        for group in ([t for t in todo if len(t[1]) > 1], [t for t in todo if len(t[1]) == 1]):
            for batch in _longest_first(group, lambda item: len(item[1]), self._rows):
                length = len(batch[0][1])
                rows = tokens.new_tensor([row for row, _ in batch])
                targets = tokens.new_tensor([ids + (IGNORE,) * (length - len(ids)) for _, ids in batch])
                own_noise = later[rows, :, : length - 1].flatten(0, 1)
                if cache is None or length == 1:
                    scores = _average([first[rows]], targets)
                elif self.particles and draws > 1:
                    keys = [stream_key(self.seed, "resampling", contexts[row]) for row, _ in batch]
                    scores = self._filter(first[rows], targets, own_noise, cache.select(rows), keys)
                else:
                    rest = self._continue(targets[:, :-1], own_noise, cache.select(rows))
                    scores = _average([first[rows], rest], targets)
                for (row, ids), score in zip(batch, scores, strict=True):
                    yield (contexts[row], ids), score

    def _continue(self, ids: Tensor, noise: Tensor, cache: KVCache) -> Tensor:
        """Log-probabilities (B, draws, T, vocab) after ids (B, T). No real token attends to their padding."""
        latents = prior_inputs(self.model.config, noise)
        logits = self.model(ids.clamp(min=0), cache=cache, draws=self._draws, **latents).logits
        return _log_softmax(logits, self._draws)

    def _filter(
        self, log_p: Tensor, targets: Tensor, noise: Tensor, cache: KVCache, keys: list[int]
    ) -> list[Score]:
        """Scores targets (B, T) a token at a time, from the first one's log_p (B, draws, 1, vocab).

        The proposal is the prior, so each step gives a whole distribution, whatever tokens follow.
        """
        rows, length = targets.shape
        particles = Particles(cache, rows, self._draws, targets.device)
        offsets = uniform(keys, length, 1).to(targets.device)
        total, greedy = targets.new_zeros(rows, dtype=torch.float64), targets.new_ones(rows, dtype=torch.bool)
        for t, ids in enumerate(targets.unbind(1)):
            if t:
                particles.resample(offsets[:, t, 0])
                log_p = self._continue(targets[:, t - 1 : t], noise[:, t - 1 : t], cache)
            mixture = (log_p[:, :, 0] + particles.log_weights.to(log_p.dtype).unsqueeze(2)).logsumexp(1)
            greedy &= (mixture.argmax(1) == ids) | (ids == IGNORE)
            picked = log_p[torch.arange(rows), :, 0, ids.clamp(min=0)]
            total += torch.where(ids == IGNORE, 0, particles.weigh(picked))
        return [Score(*values) for values in zip(total.tolist(), greedy.tolist(), strict=True)]

    def _noise(self, texts: Sequence[Ids], ahead: int) -> Tensor:
        """(texts * draws, longest + ahead, H), aligned with the left-padded texts."""
        names = [stream_key(self.seed, "context", text) for text in texts]
        keys = [stream_key(name, draw) for name in names for draw in range(self._draws)]
        lengths = [len(text) for text in texts for _ in range(self._draws)]
        noise = uniform(keys, slots := max(lengths) + ahead, self.model.config.latent_bits)
        return align_noise(noise, lengths, slots).to(self.model.device)


def _longest_first(items: list[T], length: Callable[[T], int], size: int) -> list[list[T]]:
    """Batches with little padding. The first is the largest, so that a lack of memory shows at once."""
    ordered = sorted(items, key=length, reverse=True)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def _log_softmax(logits: Tensor, draws: int) -> Tensor:
    """Logits (B * draws, T, vocab) to log-probabilities (B, draws, T, vocab)."""
    return torch.log_softmax(widen(logits), -1).unflatten(0, (-1, draws))


def _average(steps: list[Tensor], targets: Tensor) -> list[Score]:
    """Scores targets (B, T) by log-probabilities (B, draws, t, vocab) whose lengths t add up to T."""
    rows, draws = steps[0].shape[:2]
    total = targets.new_zeros(rows, draws, dtype=torch.float64)
    greedy = targets.new_ones(rows, dtype=torch.bool)
    for log_p, ids in zip(steps, targets.split([step.shape[2] for step in steps], 1), strict=True):
        index = ids.clamp(min=0)[:, None, :, None].expand(-1, draws, -1, -1)
        picked = torch.where((ids != IGNORE).unsqueeze(1), log_p.gather(3, index).squeeze(3), 0).double()
        if draws > 1:  # each draw counts by how well it explains the continuation so far
            earlier = total.unsqueeze(2) + picked.cumsum(2) - picked
            log_p = (log_p + earlier.log_softmax(1).to(log_p.dtype).unsqueeze(3)).logsumexp(1, keepdim=True)
        greedy &= ((log_p[:, 0].argmax(-1) == ids) | (ids == IGNORE)).all(1)
        total += picked.sum(2)
    means = total.logsumexp(1) - math.log(draws)
    return [Score(*values) for values in zip(means.tolist(), greedy.tolist(), strict=True)]
