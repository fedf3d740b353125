"""Text from prompts."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from tokenizers import Tokenizer

from freetf.errors import UserError
from freetf.inference.decoding import Decoder
from freetf.inference.sampling import Sampler
from freetf.inference.steering import Steering, encode_prompt, too_long
from freetf.inference.text_stream import TextStream
from freetf.model.noise import stream_key, uniform
from freetf.model.precision import widen
from freetf.model.transformer import FreeTransformer


@dataclass
class Completion:
    """What followed one prompt."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)  # without the end-of-text marker
    codes: list[int] = field(default_factory=list)  # the latent of each position read, the prompt's first
    finish: str = ""  # why it ended: "eos", "stop", "length", or "context" when the context is full
    # For each drawn token, an end-of-text marker too: nats, given the latents, before temperature, top-k and
    # top-p. Rounding differs between batches, so these take no part in `==`.
    log_probs: list[float] = field(default_factory=list, compare=False)


@torch.no_grad()
def generate(
    model: FreeTransformer,
    tokenizer: Tokenizer,
    prompts: str | Sequence[str | Sequence[int]],
    *,
    max_new_tokens: int = 100,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_at_eos: bool = True,
    stop: Sequence[str] = (),
    steering: Steering | None = None,
    on_text: Callable[[int, str], object] | None = None,
) -> list[Completion]:
    """Continues each prompt, a text or a list of ids, in one batch.

    With a `seed`, a prompt's result does not depend on the other prompts; repeats of a prompt differ.
    A completion ends before the first of the `stop` strings. `on_text(row, piece)` streams the text.
    """
    sampler, steering = Sampler(temperature, top_k, top_p), steering or Steering()
    if max_new_tokens < 1:
        raise UserError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
    prompts = [prompts] if isinstance(prompts, str) else prompts
    ids = [encode_prompt(model, tokenizer, p) if isinstance(p, str) else list(p) for p in prompts]
    if not ids or not all(ids):
        raise UserError("there is nothing to continue: give at least one prompt, and no empty list of ids.")
    config, longest = model.config, max(map(len, ids))
    if longest > config.max_seq_len:
        raise too_long(model, longest)
    stops = [stop] if isinstance(stop, str) else [text for text in stop if text]
    ends = config.end_ids if stop_at_eos else []
    rows = [_Row(tokenizer, prompt, config.max_seq_len, max_new_tokens, ends, stops) for prompt in ids]
    steps = max(row.limit for row in rows)

    seed = secrets.randbits(62) if seed is None else seed
    names = _row_names(ids)
    noise = steering.noise(seed, names, longest + steps, config.latent_bits, [len(row) for row in ids])
    draws = uniform([stream_key(seed, "tokens", name) for name in names], steps, 1).to(model.device)
    decoder = Decoder(model, ids, steps - 1, noise, steering.shared or steering.prior_prompt)
    logits, known = decoder.prefill.logits, tokenizer.get_vocab_size()
    assert logits is not None
    for step in range(steps):
        scores = logits[:, -1, :known]  # rows past `known` only pad the vocabulary
        tokens = sampler(scores, draws[:, step])
        log_probs = widen(scores).log_softmax(-1).gather(1, tokens).tolist()
        for index, (row, (token,)) in enumerate(zip(rows, tokens.tolist(), strict=True)):
            if row.completion.finish:
                continue
            row.completion.log_probs += log_probs[index]
            if (piece := row.add(token, on_text is not None)) and on_text:
                on_text(index, piece)
        if all(row.completion.finish for row in rows):
            break
        logits = decoder.step(tokens)
    for row, prompt, codes in zip(rows, ids, decoder.codes.tolist(), strict=True):
        row.completion.codes = codes[longest - len(prompt) : longest + row.drawn - 1]
    return [row.completion for row in rows]


def _row_names(prompts: list[list[int]]) -> list[int]:
    """Names each row by its prompt, and by how often that came before."""
    seen: Counter[tuple[int, ...]] = Counter()
    names = []
    for prompt in map(tuple, prompts):
        names.append(stream_key(prompt, seen[prompt]))
        seen[prompt] += 1
    return names


class _Row:
    """Collects one completion, and decides when it ends."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        context: int,
        wanted: int,
        ends: list[int],
        stops: list[str],
    ) -> None:
        self.stream, self.ends, self.stops = TextStream(tokenizer, prompt), ends, stops
        self.wanted, self.limit = wanted, min(wanted, context - len(prompt) + 1)
        self.completion, self.drawn = Completion(), 0

    def add(self, token: int, streaming: bool) -> str:
        """Takes the next token, and returns the text that has become certain."""
        done = self.completion
        self.drawn += 1
        if token in self.ends:
            done.finish = "eos"
        else:
            done.tokens.append(token)
            if self.drawn == self.limit:
                done.finish = "length" if self.limit == self.wanted else "context"
        if not (done.finish or streaming or self.stops):
            return ""
        text = self.stream.text(done.tokens)
        if cuts := [text.index(stop) for stop in self.stops if stop in text]:
            text, done.finish = text[: min(cuts)], "stop"
        if not done.finish:  # hold back half a character, and what may become a stop string
            text = text.rstrip("\ufffd")
            text = text[: max(len(done.text), len(text) - max(map(len, self.stops), default=1) + 1)]
        piece, done.text = text[len(done.text) :], text
        return piece
