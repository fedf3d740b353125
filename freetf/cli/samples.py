"""The samples of `freetf generate`: the model that draws them, and their printing."""

import json
import logging
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from freetf.cli.prompts import PromptRow
from freetf.config.targets import find_class
from freetf.console import echo
from freetf.data.prompts import PromptEncoder
from freetf.devices import count_gpus, explaining_memory
from freetf.errors import UserError
from freetf.inference.decoding import Sampler
from freetf.inference.generation import Completion, Generator
from freetf.inference.steering import (
    Codes,
    Steering,
    check_code,
    encode_latents,
    interpolate_latents,
    load_latents,
    save_latents,
)
from freetf.io import check_output
from freetf.legacy.latents import inherit_format, replay_config
from freetf.model.config import FreeTransformerConfig
from freetf.model.ops import prepare_for_decoding
from freetf.model.transformer import FreeTransformer
from freetf.weights.loading import load_for_sampling

log = logging.getLogger(__name__)

NEW_TOKENS, CHAT_TOKENS = 100, 512
CLEAR, CODE = "/clear", "/code"


def load_steered_model(options: Namespace) -> tuple[FreeTransformer, Tokenizer, Steering]:
    """The model, its tokenizer, and the steering that the flags ask for."""
    if options.device == "cuda" and not count_gpus("cuda"):
        raise UserError("there is no GPU here: leave out --device.")
    if options.save_latents:
        check_output(options.save_latents.expanduser(), "format_version", "codes")
    steering = Steering(
        seed=options.latent_seed,
        shared=options.share_latents,
        prior_prompt=options.prior_prompt,
        codes=options.latents and load_latents(options.latents),
        pins=dict(options.pin),
        after_prompt=options.after_prompt,
        mode=options.posterior_mode,
    )
    model_class = find_class(options.model_class, FreeTransformer) if options.model_class else None
    with explaining_memory("the model itself does not fit, so choose another --device or machine"):
        model, tokenizer = load_for_sampling(options.checkpoint, options.device != "cpu", model_class)
    _check_flags(model.config, options, steering)
    if model_class is None:  # another class might change its weights or its blocks
        prepare_for_decoding(model)
    model.config = replay_config(model.config, tokenizer, steering.codes)
    seed = options.latent_seed or 0
    encode = partial(encode_latents, model, tokenizer, seed=seed, mode=options.posterior_mode)
    if options.latents_from is not None:
        steering.codes = [encode(options.latents_from)]
    if options.toward is not None:
        target, mix = encode(options.toward), 0.5 if options.mix is None else options.mix
        steering.codes = [interpolate_latents(row, target, mix, seed) for row in steering.codes or ()]
    if spans := options.keep_positions:
        steering.codes = [_keep_positions(row, spans) for row in steering.codes or ()]
    if spans := options.keep_bits:  # cut short, so that a vast range gets its error at once
        steering.keep_bits = [bit for span in spans for bit in span[: model.config.latent_bits + 1]]
    return model, tokenizer, steering


def _check_flags(config: FreeTransformerConfig, options: Namespace, steering: Steering) -> None:
    """Refuses the flags that are for another kind of model."""
    steered = not steering.is_default or options.save_latents or options.latents_from is not None
    if steered and not config.latent_bits:
        raise UserError("this model has no latent (latent_bits=0): leave out the flags that steer it.")
    if steered and config.has_modes:
        raise UserError(
            "this model has modes, with one code for a whole sample and no encoder: leave out the files of "
            "latents and the other flags that steer them, and use --code, --each-code or --strength."
        )
    if not config.has_modes and (options.each_code or (options.code, options.strength) != (None, None)):
        raise UserError(
            "only a model trained with model.latent_posterior=exact has modes: "
            "leave out --code, --each-code and --strength."
        )


def _keep_positions(codes: Codes, spans: list[range]) -> Codes:
    kept = [code if any(place in span for span in spans) else None for place, code in enumerate(codes)]
    return inherit_format(kept, [codes])


class _Sample(NamedTuple):
    """A sample to draw."""

    row: dict[str, Any]  # the fields to repeat beside it in JSON
    start: str  # the text to print before it
    ids: list[int]  # of its prompt
    code: int | None  # None: drawn, if the model has modes


class SamplePrinter:
    """A printer of the samples that `options` ask for. `prompts` tell whether this is a chat."""

    def __init__(
        self,
        model: FreeTransformer,
        tokenizer: Tokenizer,
        options: Namespace,
        steering: Steering,
        prompts: list[PromptRow],
    ) -> None:
        self.model, self.tokenizer, self.options, self.steering = model, tokenizer, options, steering
        self.encoder = PromptEncoder(model.config, tokenizer, options.raw, options.parse_markers)
        contents = [prompt.arguments(options.chat, options.system)[0] for prompt in prompts]
        self.chat = any(map(self.encoder.is_chat, contents))
        self.code = None if options.code is None else check_code(model.config, options.code)
        sampling = options.temperature, options.top_k, options.top_p
        greedy = options.each_code and sampling == (None, None, None)  # so that only the codes differ
        self.generator = Generator(
            model,
            tokenizer,
            Sampler(0) if greedy else Sampler.of(model.config, *sampling),
            options.max_new_tokens or (CHAT_TOKENS if self.chat else NEW_TOKENS),
            [] if options.ignore_eos else self.encoder.end_ids(contents),
            options.stop,
            options.seed,
            strength=1.0 if options.strength is None else options.strength,
        )

    def in_batches(self, prompts: list[PromptRow], size: int | None, as_json: bool) -> None:
        """Checks every prompt first. Prints each batch as it ends, and a single sample as it is written."""
        options, codes = self.options, self.steering.codes
        total = len(prompts) * options.num_samples * (self.model.config.n_codes if options.each_code else 1)
        if codes is not None and len(codes) not in (1, total):
            raise UserError(f"{len(codes)} latent sequences for {total} samples: give one, or one each.")
        encoded = [(prompt, *self._encode(prompt), self._codes(prompt)) for prompt in prompts]
        samples = (
            _Sample(prompt.row, start, ids, code)
            for prompt, start, ids, wanted in encoded
            for code in wanted
            for _ in range(options.num_samples)
        )
        streaming, number, finishes, latents = total == 1 and not as_json, 0, set(), []
        while batch := list(islice(samples, min(size or total, total))):
            steering = self.steering
            if codes is not None and len(codes) > 1:
                steering = replace(steering, codes=codes[number : number + len(batch)])
            for sample, completion in zip(batch, self._complete(batch, steering, streaming), strict=True):
                number += 1
                if as_json:
                    _print_json(sample.row, completion)
                elif not streaming:
                    code = "" if completion.code is None else f": code {completion.code}"
                    echo(f"--- {number}{code} ---\n{sample.start}{completion.text}")
                finishes.add(completion.finish)
                latents += [completion.codes] if options.save_latents else []
        self._warn_if_cut(finishes)
        if options.save_latents:
            save_latents(options.save_latents, latents)

    def _codes(self, prompt: PromptRow) -> Codes:
        """The codes to answer a prompt with: those of the flags, or else its row's own. None is drawn."""
        config = self.model.config
        if self.options.each_code:
            return range(config.n_codes)
        if self.code is not None or not config.has_modes or prompt.row.get("code") is None:
            return [self.code]
        try:
            return [check_code(config, prompt.row["code"])]
        except UserError as error:
            raise UserError(f"{prompt.place}: {error} If `code` means something else, rename it.") from error

    def interactively(self) -> None:
        """Answers each line. A chat remembers its turns, and neither a bad line nor Ctrl-C ends it."""
        history: list[dict[str, str]] = []
        modes, code, each = self.model.config.has_modes, self.code, self.options.each_code
        for line in chain(
            self.options.prompt or (), _typed_lines(self.chat and not each, modes and not each)
        ):
            try:
                if self.chat and line.strip() == CLEAR:
                    history, code = [], self.code
                elif (self.chat or modes) and (typed := re.fullmatch(rf"{CODE}(?:\s+(\S+))?", line.strip())):
                    code = self._switch_code(typed[1], code)
                elif line.strip() and each:  # The codes' answers make no one history, so a line stands alone.
                    self.in_batches([PromptRow.of(line)], self.options.batch_size, self.options.json)
                elif line.strip():
                    history, code = self._reply(history, line, code)
            except UserError as error:
                if not sys.stdin.isatty():  # a program would wait for the answer
                    raise
                echo(f"error: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                echo()

    def _switch_code(self, word: str | None, code: int | None) -> int | None:
        """The code to go on with after `/code WORD`. With no word, it shows the `code` in force."""
        if self.options.each_code:
            raise UserError(f"every code answers under --each-code: leave that out to use {CODE}.")
        if word is None and self.model.config.has_modes:
            echo("The next answer draws a code." if code is None else f"Code {code}.", file=sys.stderr)
            return code
        number = word and re.fullmatch("-?[0-9]{1,9}", word)
        self.code = check_code(self.model.config, int(number[0]) if number else word)
        return self.code

    def _reply(
        self, history: list[dict[str, str]], line: str, code: int | None
    ) -> tuple[list[dict[str, str]], int | None]:
        """Prints the answer to `line`. Returns the history with both, and the code that a chat keeps."""
        if not self.chat:
            start, ids = self._encode(PromptRow.of(line))
        else:
            earlier, history = history, self._fitted([*history, {"role": "user", "content": line}])
            start, ids = self._encode(PromptRow({"messages": history}, {}))
            if len(history) <= len(earlier):
                log.warning("the model's context is full, so it forgets the oldest turns.")
        sample = _Sample({"prompt": line}, start, ids, code)
        (completion,) = self._complete([sample], self.steering, streaming=not self.options.json)
        if self.options.json:
            _print_json(sample.row, completion)
        self._warn_if_cut({completion.finish})
        if not self.chat:
            return [], code
        return [*history, {"role": "assistant", "content": completion.text}], completion.code

    def _fitted(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        """The turns, without as many of the oldest exchanges as it takes to leave the answer room."""
        self._encode(PromptRow({"messages": turns[-1:]}, {}))  # refuses a line that is too long by itself
        context = self.model.config.max_seq_len
        room = max(context - self.generator.max_new_tokens, context * 3 // 4)
        while len(turns) > 1:
            messages, _ = PromptRow({"messages": turns}, {}).arguments(True, self.options.system)
            if len(self.encoder.encode(messages)) <= room:
                break
            turns = turns[2:]
        return turns

    def _encode(self, prompt: PromptRow) -> tuple[str, list[int]]:
        """The text to print before the prompt's samples, and its ids."""
        content, template = prompt.arguments(self.options.chat, self.options.system)
        try:
            ids = self.encoder.encode(content, self.model.config.max_seq_len, **template)
        except UserError as error:
            raise UserError(f"{prompt.place}: {error}" if prompt.place else str(error)) from error
        return "" if self.encoder.is_chat(content) else content, ids

    def _complete(self, batch: list[_Sample], steering: Steering, streaming: bool) -> list[Completion]:
        """A batch's completions. With `streaming`, prints its one sample as it is written."""
        unprinted = [batch[0].start]  # it waits for the first piece, so that an error prints alone
        ids, codes = [sample.ids for sample in batch], [sample.code for sample in batch]

        def stream(row: int, piece: str) -> None:
            echo(unprinted.pop() if unprinted else "", piece, sep="", end="")

        several = "--num-samples or --batch-size" if self.options.num_samples > 1 else "--batch-size"
        cure = f"lower {several} or --max-new-tokens"
        if len(ids) == 1:
            cure = "lower --max-new-tokens, or shorten the prompt"
        with explaining_memory(cure):
            found = self.generator.complete(ids, steering, stream if streaming else None, codes)
        if streaming:
            stream(0, "\n")
        return found

    def _warn_if_cut(self, finishes: set[str]) -> None:
        if "context" in finishes:
            log.warning(
                f"stopped early: the model's context of {self.model.config.max_seq_len} tokens is full."
            )
        if "length" in finishes and self.chat and not self.options.ignore_eos:
            log.warning(
                f"an answer was cut at {self.generator.max_new_tokens} tokens: raise --max-new-tokens."
            )


def _print_json(row: dict[str, Any], completion: Completion) -> None:
    """Prints a sample after its prompt's fields. It has a `code` if the model has modes, and else `codes`."""
    fields = asdict(completion)
    del fields["code" if completion.code is None else "codes"]
    echo(json.dumps(row | fields))


def _typed_lines(chat: bool, modes: bool) -> Iterator[str]:
    """The lines of standard input, with a prompt mark and line editing on a terminal."""
    mark = "> " if sys.stdin.isatty() else ""
    if mark:
        with suppress(ImportError):
            import readline  # noqa: F401, as importing it gives `input` line editing and history
        clear = f" {CLEAR} starts a new chat." if chat else ""
        code = f" {CODE} K chooses a code." if modes else ""
        echo(f"Ctrl-C stops an answer, and Ctrl-D quits.{clear}{code}", file=sys.stderr)
    while True:
        if not sys.stdout.isatty():  # `input` would write the mark among the answers
            echo(mark, end="", file=sys.stderr)
        try:
            yield input(mark if sys.stdout.isatty() else "").removesuffix("\r")
        except UnicodeError as error:
            raise UserError("standard input is not UTF-8 text: convert it.") from error
        except EOFError:
            echo(end="\n" if mark else "", file=sys.stderr)
            return
