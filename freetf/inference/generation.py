"""Text from prompts."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from tokenizers import Tokenizer

from freetf.data.prompts import Prompt, PromptEncoder
from freetf.errors import UserError
from freetf.inference.decoding import Decoder
from freetf.inference.footprint import require_room
from freetf.inference.sampling import Sampler
from freetf.inference.steering import Steering, UnmarkedCodes
from freetf.inference.text_stream import TextStream
from freetf.model.noise import stream_key, uniform
from freetf.model.precision import widen
from freetf.model.spans import settled_positions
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


def generate(
    model: FreeTransformer,
    tokenizer: Tokenizer,
    prompts: str | Sequence[Prompt],
    *,
    max_new_tokens: int = 100,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_at_eos: bool = True,
    stop: Sequence[str] = (),
    raw: bool = False,
    parse_markers: bool = False,
    steering: Steering | None = None,
    on_text: Callable[[int, str], object] | None = None,
) -> list[Completion]:
    """Continues each prompt, in one batch. A prompt is a text, a list of ids, or a conversation to answer.

    A model with `chat_prompts` answers a text as a user's message, unless `raw`. With `parse_markers` a text
    is already rendered. `temperature`, `top_k` and `top_p` default to the model's `sampling`.
    With a `seed`, a prompt's result does not depend on the other prompts; repeats of a prompt differ.
    A completion ends before the first of the `stop` strings. `on_text(row, piece)` streams the text.
    """
    given = [prompts] if isinstance(prompts, str) else prompts
    config = steering.prompt_config(model.config, tokenizer) if steering else model.config
    encoder = PromptEncoder(config, tokenizer, raw, parse_markers)
    ids = [encoder.encode(prompt, config.max_seq_len) for prompt in given]
    sampler, ends = (
        Sampler.of(config, temperature, top_k, top_p),
        encoder.end_ids(given) if stop_at_eos else [],
    )
    writer = Writer(
        model, tokenizer, sampler, max_new_tokens, ends, [stop] if isinstance(stop, str) else stop, seed
    )
    return writer.complete(ids, steering, on_text)


@dataclass
class Writer:
    """Generates batch after batch, with the results that one batch of all the prompts would have."""

    model: FreeTransformer
    tokenizer: Tokenizer
    sampler: Sampler
    max_new_tokens: int
    ends: Sequence[int]
    stops: Sequence[str] = ()
    seed: int | None = None
    window: int | None = None  # the context, if shorter than the model's; the prompts must fit it

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise UserError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        self._seed = secrets.randbits(62) if self.seed is None else self.seed
        self._seen: Counter[tuple[int, ...]] = Counter()

    @torch.no_grad()
    def complete(
        self,
        prompts: Sequence[list[int]],
        steering: Steering | None = None,
        on_text: Callable[[int, str], object] | None = None,
    ) -> list[Completion]:
        model, config, steering = self.model, self.model.config, steering or Steering()
        if not prompts or not all(prompts):
            raise UserError(
                "there is nothing to continue: give at least one prompt, and no empty list of ids."
            )
        count, lengths = len(prompts), [len(prompt) for prompt in prompts]
        longest, window = max(lengths), self.window or config.max_seq_len
        limits = [min(self.max_new_tokens, window - length + 1) for length in lengths]
        steps, stops = max(limits), [text for text in self.stops if text]
        # A CPU lends the cache's pages only as they are written, and the samples may end early.
        certain = longest + (
            steps if model.device.type != "cpu" or not (self.ends or stops) else min(steps, 256)
        )
        require_room(model, count * longest, count * certain, count, longest * (min(lengths) < longest))
        rows = [
            _Row(TextStream(self.tokenizer, prompt), limit, self.max_new_tokens, self.ends, stops)
            for prompt, limit in zip(prompts, limits, strict=True)
        ]

        names = [self._name(tuple(prompt)) for prompt in prompts]
        settled = [settled_positions(config.latent_span, length) for length in lengths]
        noise = steering.noise(self._seed, names, longest + steps, config.latent_bits, settled)
        draws = uniform([stream_key(self._seed, "tokens", name) for name in names], steps, 1).to(model.device)
        decoder = Decoder(model, prompts, steps - 1, noise, steering.shared or steering.prior_prompt)
        logits, known = decoder.prefill.logits, self.tokenizer.get_vocab_size()
        assert logits is not None
        for step in range(steps):
            scores = logits[:, -1, :known]  # rows past `known` only pad the vocabulary
            tokens = self.sampler(scores, draws[:, step])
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
        kind = UnmarkedCodes if steering.unmarked else list
        for row, length, codes in zip(rows, lengths, decoder.codes.tolist(), strict=True):
            row.completion.codes = kind(codes[longest - length : longest + row.drawn - 1])
        return [row.completion for row in rows]

    def _name(self, prompt: tuple[int, ...]) -> int:
        """Names a row by its prompt, and by how often that came before."""
        self._seen[prompt] += 1
        return stream_key(prompt, self._seen[prompt] - 1)


class _Row:
    """Collects one completion, and decides when it ends."""

    def __init__(
        self, stream: TextStream, limit: int, wanted: int, ends: Sequence[int], stops: list[str]
    ) -> None:
        self.stream, self.limit, self.wanted, self.ends, self.stops = stream, limit, wanted, ends, stops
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
