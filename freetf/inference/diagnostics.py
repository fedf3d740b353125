"""Diagnostics of a latent: how far it reaches, what its bits say, where it helps, and what it varies.

Each function takes held-out `text`: a string, which is cut into windows of the model's context, or batches
with `tokens` and `targets` (B, T), and optionally `mask` and `documents`. Results depend on the seed and the
order of the windows, and not on how they are batched. The latent at position t is the last one that the
prediction of token t + 1 can use, so that token is "1 token later".
A latent that spans several positions stands at the first.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from freetf.console import track
from freetf.data.prompts import PromptEncoder
from freetf.data.windows import IGNORE
from freetf.errors import UserError
from freetf.inference.batches import model_inputs, sample_noise
from freetf.inference.generation import BROKEN, TextStream, generate
from freetf.model.transformer import FreeTransformer, Output

DISTANCES = 32
FAINT_RISE = 0.01  # nats over all distances, below which a latent has no reach to speak of
ROWS = 8  # latent sequences in one forward pass
BEFORE, AFTER = 6, 3  # tokens of a context
RARE = 5  # a token's mean counts as if it had this many more average occurrences
NGRAM, PROMPT_TOKENS = 3, 8
# In place of a model's own sampling settings, which may be greedy.
FULL_DISTRIBUTION: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}

Text = str | Iterable[Mapping[str, Any]]
Window = dict[str, Tensor]  # the model's inputs for one row, (1, T), without padding


@dataclass
class Reach:
    """The cost in nats of redrawing one latent, 1, 2, ... 32 tokens later; None where it was not measured."""

    rise: list[float | None]
    stderr: list[float | None]
    mean_distance: float  # in tokens; 0 if the decoder ignores the latent


@dataclass
class Bit:
    """One bit of the latent. Its tokens are those that come next; a context is the text (before, after)."""

    number: int
    gain: float  # nats per token that are lost when the prior draws this bit everywhere
    stderr: float | None
    kl_bits: float  # per latent
    on: float  # its mean probability
    on_tokens: list[tuple[str, float]]  # with the bit's mean probability before each
    off_tokens: list[tuple[str, float]]
    on_contexts: list[tuple[str, str]]
    off_contexts: list[tuple[str, str]]


class TokenGain(NamedTuple):
    """A piece of text, with what the encoder's latents gain on it."""

    text: str
    gain: float | None  # nats; None if the token is not scored
    kl_bits: float | None  # of the latent just before it


@dataclass
class SampleScores:
    """The diversity and the quality of the samples at one temperature."""

    temperature: float
    diversity: float  # the share of distinct trigrams among those of one prompt's samples
    quality: float  # the share of the samples' trigrams that occur in the held-out text
    stderr: float | None  # of the quality, over prompts
    prompt: str  # the first
    examples: list[str]  # its samples


@torch.no_grad()
def latent_reach(
    model: FreeTransformer, tokenizer: Tokenizer, text: Text, *, draws: int = 16, seed: int = 0
) -> Reach:
    """The cost of having the prior redraw one of the encoder's latents, in `draws` trials a window."""
    _require_positive("draws", draws)
    rises, counts = [], []
    for window in _encoded_windows(model, tokenizer, text, seed, "Measuring the latent's reach"):
        parts = []
        for trials in torch.arange(draws).split(ROWS):
            noise = [window.noise(f"reach {n}", extra=1) for n in trials.tolist()]
            parts.append(redraw_one_latent(model, window.inputs, window.out, torch.cat(noise)))
        rises.append(torch.cat([rise for rise, _ in parts]).sum(0))
        counts.append(torch.cat([count for _, count in parts]).sum(0))
    rise, error = _mean_and_error(torch.stack(rises), torch.stack(counts))
    return Reach(_finite_or_none(rise), _finite_or_none(error), mean_distance(rise))


def redraw_one_latent(
    model: FreeTransformer, inputs: Mapping[str, Tensor], out: Output, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """The rise in cross-entropy at each distance, and whether a target is there to rise; both (N, 32).

    `out` is the model's output for `inputs` (B, T). `noise` (N, T, H + 1) holds N / B trials for each row,
    and chooses the position and its new code. This is one forward pass, whatever the inputs hold.
    """
    assert out.ce is not None and out.charged is not None and out.distributions is not None
    draws, length = len(noise) // len(out.ce), noise.shape[1]

    def repeated(values: Tensor) -> Tensor:
        return values.repeat_interleave(draws, 0)

    place = (noise[..., -1] * repeated(out.charged)).argmax(1, keepdim=True)
    bits = out.distributions
    starts = torch.arange(length, device=place.device).expand(len(noise), -1)
    starts = starts if bits.spans is None else repeated(bits.spans.starts)
    place = starts.gather(1, place)
    codes = torch.where(starts == place, bits.without_encoder().draw(noise[..., :-1]), repeated(out.codes))
    rise = model(**inputs, codes=codes, draws=draws).ce.double() - repeated(out.ce)
    scored = repeated(out.charged & (inputs["targets"] != IGNORE))
    if "documents" in inputs:
        documents = repeated(inputs["documents"])
        scored &= documents == documents.gather(1, place)
    later = place + torch.arange(DISTANCES, device=place.device)
    counted = (later < length) & scored.gather(1, later.clamp(max=length - 1))
    return torch.where(counted, rise.gather(1, later.clamp(max=length - 1)), 0), counted.long()


def mean_distance(rise: Tensor) -> float:
    """The mean of the distances 1 to 32, each weighted by its rise (32,), which is NaN where unknown."""
    rise = rise.nan_to_num().cpu()
    if rise.sum() < FAINT_RISE:
        return 0.0
    # Rises that are negative by chance could take the mean out of its range.
    return float((rise @ torch.arange(1, DISTANCES + 1).to(rise) / rise.sum()).clamp(1, DISTANCES))


@torch.no_grad()
def describe_bits(
    model: FreeTransformer, tokenizer: Tokenizer, text: Text, *, top: int = 5, seed: int = 0
) -> list[Bit]:
    """Each bit's gain, and the `top` tokens and contexts in which it is most on and most off."""
    _require_positive("top", top)
    masks = 1 << torch.arange(model.config.latent_bits, device=model.device).view(-1, 1)
    gains, targets, logits, kls = [], [], [], []
    places: list[tuple[list[int], int]] = []  # a window's ids, and the index of a scored token
    for window in _encoded_windows(model, tokenizer, text, seed, "Describing the latent's bits"):
        out, scored, ids = window.out, window.inputs["targets"][0] != IGNORE, _ids(window.inputs)
        assert out.distributions is not None and out.ce is not None
        prior = out.distributions.without_encoder().draw(window.noise("prior"))
        gains.append((window.ce(out.codes & ~masks | prior & masks) - out.ce).sum(1))
        targets.append(scored.sum())
        logits.append(out.distributions.posterior[0, scored].cpu())
        kls.append(out.distributions.bit_kl()[0, scored].cpu())
        places += [(ids, t + 1) for t in scored.nonzero().flatten().tolist()]
    gain, error = map(_finite_or_none, _mean_and_error(torch.stack(gains), torch.stack(targets).view(-1, 1)))
    vocabulary, token_of, counts = torch.tensor([ids[t] for ids, t in places]).unique(True, True, True)

    def context(place: int) -> tuple[str, str]:
        ids, t = places[place]
        before, whole = (_decode(tokenizer, ids[max(0, t - BEFORE) : end]) for end in (t, t + AFTER))
        before = before if whole.startswith(before) else before.rstrip(BROKEN)  # half a character
        return before, whole[len(before) :]

    bits = []
    for bit, logit in enumerate(torch.cat(logits).double().T):
        on = logit.sigmoid()
        sums = torch.bincount(token_of, on)
        lean = (sums - counts * on.mean()) / (counts + RARE)
        tokens, contexts = [], []
        for sign in (1, -1):
            chosen = [i for i in (sign * lean).argsort(descending=True)[:top].tolist() if sign * lean[i] > 0]
            tokens.append(
                [(_token_text(tokenizer, int(vocabulary[i])), float(sums[i] / counts[i])) for i in chosen]
            )
            surest = (sign * logit).argsort(descending=True)[: 4 * top].tolist()  # text repeats itself
            contexts.append(list(dict.fromkeys(map(context, surest)))[:top])
        kl_bits = float(torch.cat(kls)[:, bit].double().mean()) / math.log(2)
        known = math.nan if (value := gain[bit]) is None else value
        bits.append(Bit(bit, known, error[bit], kl_bits, float(on.mean()), tokens[0], tokens[1], *contexts))
    return bits


@torch.no_grad()
def token_gains(
    model: FreeTransformer, tokenizer: Tokenizer, text: Text, *, draws: int = 8, seed: int = 0
) -> list[list[TokenGain]]:
    """Each window's tokens, with their cross-entropy under the prior's latents less that under the encoder's.

    Both are means over `draws`. Tokens that share a character become one piece, with the sum of their values.
    """
    _require_positive("draws", draws)
    passages = []
    for window in _encoded_windows(model, tokenizer, text, seed, "Measuring each token's gain"):
        out = window.out
        # One noise for both, so that a bit which the encoder leaves to chance makes no difference.
        noise = torch.cat([window.noise(f"posterior {n}") for n in range(draws)])
        assert out.distributions is not None
        posterior, prior = out.distributions.draw(noise), out.distributions.without_encoder().draw(noise)
        gain = (window.ce(prior) - window.ce(posterior)).mean(0)
        gain = torch.where(window.inputs["targets"][0] != IGNORE, gain, math.nan)
        values = [None, *_finite_or_none(gain)], [None, *_finite_or_none(out.kl[0] / math.log(2))]
        passages.append(_pieces(tokenizer, _ids(window.inputs), *values))
    return passages


def diversity_and_quality(
    model: FreeTransformer,
    tokenizer: Tokenizer,
    text: Text,
    *,
    temperatures: Sequence[float] = (0, 0.1, 0.2, 0.4, 0.7, 1),
    prompts: int = 8,
    samples: int = 4,
    length: int = 32,
    seed: int = 0,
) -> list[SampleScores]:
    """The scores of `samples` continuations of `length` tokens, for the openings of `prompts` windows.

    At temperature 0 the tokens are greedy, so all variety comes from the latents. It takes a baseline too.
    No model judges the samples, so scores are comparable for one tokenizer, text and set of arguments.
    """
    if prompts < 1 or samples < 2 or length < NGRAM:
        raise UserError(f"this needs at least 1 prompt, 2 samples and a length of {NGRAM}: raise them.")
    windows, context = _windows(model, tokenizer, text), model.config.max_seq_len
    known = {gram for window in windows for gram in _ngrams(_ids(window))}
    starts = []
    for window in windows[:: max(1, len(windows) // prompts)][:prompts]:
        unscored = int((window["targets"][0] != IGNORE).int().argmax())  # a pair's prompt
        starts.append(_ids(window)[: max(unscored + 1, min(PROMPT_TOKENS, context // 2))])
    rows, scores = [start for start in starts for _ in range(samples)], []
    for temperature in track(temperatures, "Sampling at each temperature"):
        sampling: dict[str, Any] = FULL_DISTRIBUTION | {"temperature": temperature}
        found = generate(
            model, tokenizer, rows, max_new_tokens=length, seed=seed, stop_at_eos=False, **sampling
        )
        pools = [
            pool
            for first in range(0, len(rows), samples)
            if (pool := [gram for row in found[first : first + samples] for gram in _ngrams(row.tokens)])
        ]
        if not pools:
            raise UserError(f"the model's context leaves no room for {NGRAM} tokens after these prompts.")
        diversity = fmean(len(set(pool)) / len(pool) for pool in pools)
        shares = [fmean(gram in known for gram in pool) for pool in pools]
        error = stdev(shares) / math.sqrt(len(shares)) if len(shares) > 1 else None
        prompt, examples = _decode(tokenizer, rows[0]), [row.text for row in found[:samples]]
        scores.append(SampleScores(temperature, diversity, fmean(shares), error, prompt, examples))
    return scores


def sample_prompt(
    model: FreeTransformer, tokenizer: Tokenizer, prompt: str | list[int]
) -> tuple[list[int], str]:
    """The ids and the text of a sample's prompt, which is a document's opening, or ids that hold markers.

    A prompt that fills the context keeps its end.
    """
    ids, context = PromptEncoder(model.config, tokenizer, raw=True).encode(prompt), model.config.max_seq_len
    if len(ids) >= context:
        ids = ids[-max(1, context // 2) :]
    elif isinstance(prompt, str):
        return ids, prompt
    return ids, _decode(tokenizer, ids)


@dataclass
class _EncodedWindow:
    """A window with the latents that the encoder gives it."""

    model: FreeTransformer
    inputs: Window
    index: int
    seed: int

    def __post_init__(self) -> None:
        self.out: Output = self.model(**self.inputs, noise=self.noise("posterior 0"))

    def noise(self, stream: str, extra: int = 0) -> Tensor:
        """The window's noise (1, T, H + extra) in this stream."""
        length, width = self.inputs["tokens"].shape[1], self.model.config.latent_bits + extra
        return sample_noise(self.seed, stream, [self.index], length, width).to(self.model.device)

    def ce(self, codes: Tensor) -> Tensor:
        """The cross-entropy (N, T) under each of the latent sequences (N, T)."""
        parts = [self.model(**self.inputs, codes=part, draws=len(part)).ce for part in codes.split(ROWS)]
        return torch.cat(parts).double()


def _encoded_windows(
    model: FreeTransformer, tokenizer: Tokenizer, text: Text, seed: int, title: str
) -> Iterator[_EncodedWindow]:
    if not model.config.latent_bits:
        raise UserError("this model has no latent (latent_bits=0): give a Free Transformer.")
    if model.config.has_modes:
        raise UserError("this diagnostic needs an encoder, and modes have none: use `freetf codes`.")
    for index, inputs in enumerate(track(_windows(model, tokenizer, text), title)):
        yield _EncodedWindow(model, inputs, index, seed)


def _windows(model: FreeTransformer, tokenizer: Tokenizer, text: Text) -> list[Window]:
    """The windows that hold a target, in order."""
    batches: Iterable[Any] = text
    if isinstance(text, str):
        ids = torch.tensor([PromptEncoder(model.config, tokenizer).text_ids(text)], dtype=torch.int64)
        parts = (part.split(model.config.max_seq_len, 1) for part in (ids[:, :-1], ids[:, 1:]))
        batches = [{"tokens": tokens, "targets": targets} for tokens, targets in zip(*parts, strict=True)]
    windows = []
    for batch in batches:
        if not isinstance(batch, Mapping) or not {"tokens", "targets"} <= batch.keys():
            raise UserError("give the text as one string, or as batches: dicts with `tokens` and `targets`.")
        inputs = model_inputs(batch, model.device)
        inputs.pop("noise", None)
        for row, real in enumerate(inputs.pop("mask", torch.ones_like(inputs["tokens"])).bool()):
            window = {name: values[row, real].unsqueeze(0) for name, values in inputs.items()}
            if (window["targets"] != IGNORE).any():
                windows.append(window)
    if not windows:
        raise UserError("there is nothing to predict: give a text of at least two tokens.")
    return windows


def _require_positive(name: str, count: int) -> None:
    if count < 1:
        raise UserError(f"{name} must be at least 1, not {count}.")


def _mean_and_error(sums: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and its standard error, with the rows (windows) as the independent units."""
    total, units = counts.sum(0), (counts > 0).sum(0)
    mean = sums.sum(0) / total
    error = ((sums - counts * mean).square().sum(0) * units / (units - 1)).sqrt() / total
    return mean, error


def _finite_or_none(values: Tensor) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def _ids(window: Window) -> list[int]:
    """The window's tokens, and its last target."""
    last = int(window["targets"][0, -1])
    return window["tokens"][0].tolist() + ([] if last == IGNORE else [last])


def _ngrams(ids: list[int]) -> list[tuple[int, ...]]:
    return [tuple(ids[start : start + NGRAM]) for start in range(len(ids) - NGRAM + 1)]


def _decode(tokenizer: Tokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False)


def _token_text(tokenizer: Tokenizer, token: int) -> str:
    """A token's text, or its name if it is half a character."""
    text = _decode(tokenizer, [token] * 2)[len(_decode(tokenizer, [token])) :]  # some drop a first space
    return str(tokenizer.id_to_token(token)) if BROKEN in text else text


def _pieces(tokenizer: Tokenizer, ids: list[int], *values: Sequence[float | None]) -> list[TokenGain]:
    """The ids' text in pieces of whole characters, each with the sums of its tokens' `values`."""
    stream, pieces, start, length = TextStream(tokenizer, []), [], 0, 0
    for end in range(1, len(ids) + 1):
        text = stream.text(ids[:end])
        if not text.endswith(BROKEN) or end == len(ids):
            known = ([value for value in series[start:end] if value is not None] for series in values)
            pieces.append(TokenGain(text[length:], *(sum(part) if part else None for part in known)))
            start, length = end, len(text)
    return pieces
