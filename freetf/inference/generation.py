"""Generation: sampling text from prompts, a token at a time over a KV cache."""

import itertools
import re
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from tokenizers import Tokenizer

from freetf.data.prompts import Prompt, PromptEncoder
from freetf.errors import UserError
from freetf.inference.batches import require_memory
from freetf.inference.decoding import Decoder, Sampler
from freetf.inference.steering import Codes, Steering, check_strength, choose_codes
from freetf.legacy.latents import inherit_format, replay_config
from freetf.model.positions import settled_positions
from freetf.model.precision import widen
from freetf.model.rng import stream_key, uniform
from freetf.model.transformer import FreeTransformer

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
BROKEN = "\ufffd"  # what a cut character or a stray byte decodes to
CERTAIN_STEPS = 256  # of a sample that may end early, the steps whose cache must fit the memory


@dataclass
class Completion:
    """The text that followed one prompt."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)  # without the end-of-text marker
    codes: list[int] = field(default_factory=list)  # the latent of each position read, the prompt's first
    finish: str = ""  # why it ended: "eos", "stop", "length", or "context" when the context is full
    # For each drawn token, an end-of-text marker too: nats, given the latents, before temperature, top-k and
    # top-p. Rounding differs between batches, so these take no part in `==`.
    log_probs: list[float] = field(default_factory=list, compare=False)
    code: int | None = None  # the whole sample's, from a model with modes, whose `codes` are empty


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
    code: int | Codes | None = None,
    strength: float = 1.0,
    steering: Steering | None = None,
    on_text: Callable[[int, str], object] | None = None,
) -> list[Completion]:
    """Continues each prompt, in one batch. A prompt is a text, a list of ids, or a conversation to answer.

    A model with `chat_prompts` answers a text as a user's message, unless `raw`. With `parse_markers` a text
    is already rendered. `temperature`, `top_k` and `top_p` default to the model's `sampling`.
    With a `seed`, a prompt's result does not depend on the other prompts; repeats of a prompt differ.
    A completion ends before the first of the `stop` strings. `on_text(row, piece)` streams the text.
    Without `stop_at_eos` it goes on past the model's end markers. `steering` chooses the latents.
    A model with modes takes a `code` instead, for all prompts or for each, and draws from its prior where
    that is None. `strength` scales a code's distance from the mean of the codes.
    """
    given = [prompts] if isinstance(prompts, str) else prompts
    config = replay_config(model.config, tokenizer, steering and steering.codes)
    encoder = PromptEncoder(config, tokenizer, raw, parse_markers)
    ids = [encoder.encode(prompt, config.max_seq_len) for prompt in given]
    sampler = Sampler.of(config, temperature, top_k, top_p)
    end_ids = encoder.end_ids(given) if stop_at_eos else []
    stops = [stop] if isinstance(stop, str) else stop
    generator = Generator(model, tokenizer, sampler, max_new_tokens, end_ids, stops, seed, strength=strength)
    return generator.complete(ids, steering, on_text, code)


@dataclass
class Generator:
    """A generator for batch after batch, with the results that one batch of all the prompts would have."""

    model: FreeTransformer
    tokenizer: Tokenizer
    sampler: Sampler
    max_new_tokens: int
    end_ids: Sequence[int]
    stops: Sequence[str] = ()
    seed: int | None = None
    window: int | None = None  # the context, if shorter than the model's; the prompts must fit it
    strength: float = 1.0  # of the codes of a model with modes

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise UserError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        check_strength(self.model.config, self.strength)
        self.stops = [text for text in self.stops if text]
        self._seed = secrets.randbits(62) if self.seed is None else self.seed
        self._seen: Counter[tuple[int, ...]] = Counter()

    @torch.no_grad()
    def complete(
        self,
        prompts: Sequence[list[int]],
        steering: Steering | None = None,
        on_text: Callable[[int, str], object] | None = None,
        code: int | Codes | None = None,
    ) -> list[Completion]:
        """The completions of one batch of prompts' ids. The other arguments are as for `generate`."""
        model, config, steering = self.model, self.model.config, steering or Steering()
        if not prompts or not all(prompts):
            raise UserError(
                "there is nothing to continue: give at least one prompt, and no empty list of ids."
            )
        if config.has_modes and not steering.is_default:
            raise UserError("a model with modes has one code for a whole sample: give code=, not steering=.")
        lengths = [len(prompt) for prompt in prompts]
        longest, window = max(lengths), self.window or config.max_seq_len
        rows = [
            _Row(self, TextStream(self.tokenizer, prompt), min(self.max_new_tokens, window - len(prompt) + 1))
            for prompt in prompts
        ]
        steps = max(row.limit for row in rows)
        self._require_room(lengths, steps)

        names = [self._name(tuple(prompt)) for prompt in prompts]
        chosen = choose_codes(model, code, self._seed, names)
        settled = [settled_positions(config.latent_span, length) for length in lengths]
        noise = steering.noise(self._seed, names, longest + steps, config.latent_bits, settled)
        draws = uniform([stream_key(self._seed, "tokens", name) for name in names], steps, 1).to(model.device)
        prior_prompt = steering.shared or steering.prior_prompt
        decoder = Decoder(model, prompts, steps - 1, noise, prior_prompt, chosen, self.strength)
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
        for row, length, codes in zip(rows, lengths, decoder.codes.tolist(), strict=True):
            own = codes[longest - length : longest + len(row.completion.log_probs) - 1]
            if config.has_modes:
                row.completion.code = own[0]
            else:
                row.completion.codes = inherit_format(own, steering.codes)
        return [row.completion for row in rows]

    def _require_room(self, lengths: list[int], steps: int) -> None:
        # A CPU lends the cache's pages only as they are written, and the samples may end early.
        if self.model.device.type == "cpu" and (self.end_ids or self.stops):
            steps = min(steps, CERTAIN_STEPS)
        rows, longest = len(lengths), max(lengths)
        masked = longest if min(lengths) < longest else 0
        require_memory(self.model, rows * longest, rows * (longest + steps), rows, masked)

    def _name(self, prompt: tuple[int, ...]) -> int:
        """The key of a row's noise, from its prompt and from how often that came before."""
        self._seen[prompt] += 1
        return stream_key(prompt, self._seen[prompt] - 1)


class TextStream:
    """An incremental decoder of the text after a prompt. A character that is whole never changes.

    Tokens wait until they end on a whole character, and are then decoded behind the previous such group,
    since some decoders drop a text's first space. tokenizers' DecodeStream does the same, but raises when a
    model draws a stray byte, and cannot give what is still waiting when the text ends.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer, self._previous = tokenizer, prompt
        self._waiting: list[int] = []
        self._settled = self._unsettled = ""
        self._count = 0

    def text(self, tokens: list[int]) -> str:
        """The text of all `tokens`, which extend those of the last call. A cut character is U+FFFD."""
        for token in tokens[self._count :]:
            self._waiting.append(token)
            self._unsettled = self._decode_waiting()
            if not self._unsettled.endswith(BROKEN):
                self._settled += self._unsettled
                self._previous, self._waiting, self._unsettled = self._waiting, [], ""
        self._count = len(tokens)
        return self._settled + self._unsettled

    def _decode_waiting(self) -> str:
        before, whole = self._decode(self._previous), self._decode(self._previous + self._waiting)
        if whole.startswith(before) and BROKEN not in whole[len(before) :]:
            return whole[len(before) :]
        # For one bad byte, a byte-fallback decoder gives up on the whole run of byte tokens around it.
        names = (self._tokenizer.id_to_token(token) or "" for token in self._waiting)
        if run := [int(m[1], 16) for m in itertools.takewhile(bool, map(_BYTE_TOKEN.fullmatch, names)) if m]:
            rest = self._decode(self._waiting)[len(self._decode(self._waiting[: len(run)])) :]
            return bytes(run).decode(errors="replace") + rest
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._waiting)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)


@dataclass
class _Row:
    """A completion in the making, with the rules that end it."""

    generator: Generator
    stream: TextStream
    limit: int  # the most tokens that the generator and the context allow
    completion: Completion = field(default_factory=Completion)

    def add(self, token: int, streaming: bool) -> str:
        """Takes the next token, and returns the text that has become certain."""
        done, stops = self.completion, self.generator.stops
        if token in self.generator.end_ids:
            done.finish = "eos"
        else:
            done.tokens.append(token)
            if len(done.tokens) == self.limit:
                done.finish = "length" if self.limit == self.generator.max_new_tokens else "context"
        if not (done.finish or streaming or stops):
            return ""
        text = self.stream.text(done.tokens)
        if cuts := [text.index(stop) for stop in stops if stop in text]:
            text, done.finish = text[: min(cuts)], "stop"
        if not done.finish:  # hold back half a character, and what may become a stop string
            text = text.rstrip(BROKEN)
            text = text[: max(len(done.text), len(text) - max(map(len, stops), default=1) + 1)]
        piece, done.text = text[len(done.text) :], text
        return piece
