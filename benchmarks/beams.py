"""Beam search and diverse beam search for a plain decoder."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from freetf import FreeTransformer
from freetf.inference.batches import left_pad
from freetf.model.cache import KVCache


@dataclass
class _Beam:
    """The beginning of an answer."""

    score: float  # its log-probability, less its penalties
    tokens: list[int]
    row: int  # in the cache


@dataclass
class _Group:
    """One beam search."""

    width: int
    live: list[_Beam]
    ended: list[tuple[float, list[int]]] = field(default_factory=list)  # by score a token, the best first

    def advance(self, candidates: list[_Beam], ends: Sequence[int], limit: int) -> list[int]:
        """Keeps the best of the longer beams, and returns their new tokens."""
        ranked = sorted(candidates, key=lambda beam: -beam.score)
        best, length = ranked[: self.width], len(ranked[0].tokens)
        for beam in best:
            if (stopped := beam.tokens[-1] in ends) or length == limit:
                self.ended.append((beam.score / length, beam.tokens[:-1] if stopped else beam.tokens))
        self.ended = sorted(self.ended, reverse=True)[: self.width]
        self.live = [beam for beam in ranked if beam.tokens[-1] not in ends][: self.width]
        to_beat = self.ended[-1][0] if len(self.ended) == self.width else -math.inf
        if length == limit or self.live[0].score / length <= to_beat:
            self.live = []
        return [beam.tokens[-1] for beam in self.live or best]


@torch.no_grad()
def beam_search(
    model: FreeTransformer,
    prompts: Sequence[list[int]],
    limit: int,
    width: int,
    groups: int = 1,
    penalty: float = 0.0,
) -> list[list[list[int]]]:
    """For each prompt, the `width` best answers of each of `groups` searches, by log-probability a token.

    An answer has at most `limit` ids, and no end marker. Several groups make the search diverse: a token
    loses `penalty` nats for each beam of an earlier group that took it in the same step.
    """
    ends = model.config.end_ids
    tokens, mask = left_pad(prompts, model.device)
    cache = KVCache(tokens.shape[1] + limit)
    searches = [[_Group(width, [_Beam(0.0, [], row)]) for _ in range(groups)] for row in range(len(prompts))]
    while True:
        logits = model(tokens, mask=mask, cache=cache, last=1).logits[:, 0]
        # Enough for a group whose best tokens were all taken by others, or end the answer.
        top = logits.log_softmax(1).topk(width * groups + len(ends))
        log_probs, ids = top.values.tolist(), top.indices.tolist()
        for search in searches:
            taken = Counter[int]()
            for group in search:
                candidates = [
                    _Beam(beam.score + log_prob - penalty * taken[token], [*beam.tokens, token], beam.row)
                    for beam in group.live
                    for log_prob, token in zip(log_probs[beam.row], ids[beam.row], strict=True)
                ]
                if candidates:
                    taken.update(group.advance(candidates, ends, limit))
        live = [beam for search in searches for group in search for beam in group.live]
        if not live:
            return [[answer for group in search for _, answer in group.ended] for search in searches]
        cache = cache.select(tokens.new_tensor([beam.row for beam in live]))
        tokens, mask = tokens.new_tensor([beam.tokens[-1:] for beam in live]), None
        for row, beam in enumerate(live):
            beam.row = row
