"""The samples of `freetf generate`: the model that draws them, and their printing."""

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, islice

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
    encode_latents,
    interpolate_latents,
    load_latents,
    save_latents,
)
from freetf.io import check_output
from freetf.legacy.latents import inherit_format, replay_config
from freetf.model.transformer import FreeTransformer
from freetf.weights.loading import load_for_sampling

log = logging.getLogger(__name__)

NEW_TOKENS, CHAT_TOKENS = 100, 512
CLEAR = "/clear"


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
    if not model.config.latent_bits and (steering != Steering() or options.save_latents):
        raise UserError("this model has no latent (latent_bits=0): leave out the flags that steer it.")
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


def _keep_positions(codes: Codes, spans: list[range]) -> Codes:
    kept = [code if any(place in span for span in spans) else None for place, code in enumerate(codes)]
    return inherit_format(kept, [codes])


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
        self.generator = Generator(
            model,
            tokenizer,
            Sampler.of(model.config, options.temperature, options.top_k, options.top_p),
            options.max_new_tokens or (CHAT_TOKENS if self.chat else NEW_TOKENS),
            [] if options.ignore_eos else self.encoder.end_ids(contents),
            options.stop,
            options.seed,
        )

    def in_batches(self, prompts: list[PromptRow], size: int | None, as_json: bool) -> None:
        """Checks every prompt first. Prints each batch as it ends, and a single sample as it is written."""
        options, codes = self.options, self.steering.codes
        total = len(prompts) * options.num_samples
        if codes is not None and len(codes) not in (1, total):
            raise UserError(f"{len(codes)} latent sequences for {total} samples: give one, or one each.")
        encoded = [(prompt, *self._encode(prompt)) for prompt in prompts]
        samples = (item for item in encoded for _ in range(options.num_samples))
        streaming, number, finishes, latents = total == 1 and not as_json, 0, set(), []
        while batch := list(islice(samples, min(size or total, total))):
            steering = self.steering
            if codes is not None and len(codes) > 1:
                steering = replace(steering, codes=codes[number : number + len(batch)])
            found = self._complete([ids for _, _, ids in batch], steering, batch[0][1] if streaming else None)
            for (prompt, start, _), completion in zip(batch, found, strict=True):
                number += 1
                if as_json:
                    echo(json.dumps(prompt.row | asdict(completion)))
                elif not streaming:
                    echo(f"--- {number} ---\n{start}{completion.text}")
                finishes.add(completion.finish)
                latents += [completion.codes] if options.save_latents else []
        self._warn_if_cut(finishes)
        if options.save_latents:
            save_latents(options.save_latents, latents)

    def interactively(self) -> None:
        """Answers each line. A chat remembers its turns, and neither a bad line nor Ctrl-C ends it."""
        history: list[dict[str, str]] = []
        for line in chain(self.options.prompt or (), _typed_lines(self.chat)):
            if self.chat and line.strip() == CLEAR:
                history.clear()
            elif line.strip():
                try:
                    history = self._reply(history, line)
                except UserError as error:
                    if not sys.stdin.isatty():  # a program would wait for the answer
                        raise
                    echo(f"error: {error}", file=sys.stderr)
                except KeyboardInterrupt:
                    if not sys.stdin.isatty():
                        raise
                    echo()

    def _reply(self, history: list[dict[str, str]], line: str) -> list[dict[str, str]]:
        """Prints the answer to `line`, and returns the history with both."""
        if not self.chat:
            start, ids = self._encode(PromptRow.of(line))
        else:
            earlier, history = history, self._fitted([*history, {"role": "user", "content": line}])
            start, ids = self._encode(PromptRow({"messages": history}, {}))
            if len(history) <= len(earlier):
                log.warning("the model's context is full, so it forgets the oldest turns.")
        (completion,) = self._complete([ids], self.steering, None if self.options.json else start)
        if self.options.json:
            echo(json.dumps({"prompt": line} | asdict(completion)))
        self._warn_if_cut({completion.finish})
        return [*history, {"role": "assistant", "content": completion.text}] if self.chat else []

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

    def _complete(self, ids: list[list[int]], steering: Steering, start: str | None) -> list[Completion]:
        """A batch's completions. With a `start`, prints that and then the one sample as it is written."""
        unprinted = [start]  # it waits for the first piece, so that an error prints alone

        def stream(row: int, piece: str) -> None:
            echo(unprinted.pop() if unprinted else "", piece, sep="", end="")

        several = "--num-samples or --batch-size" if self.options.num_samples > 1 else "--batch-size"
        cure = f"lower {several} or --max-new-tokens"
        if len(ids) == 1:
            cure = "lower --max-new-tokens, or shorten the prompt"
        with explaining_memory(cure):
            found = self.generator.complete(ids, steering, None if start is None else stream)
        if start is not None:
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


def _typed_lines(chat: bool) -> Iterator[str]:
    """The lines of standard input, with a prompt mark and line editing on a terminal."""
    mark = "> " if sys.stdin.isatty() else ""
    if mark:
        with suppress(ImportError):
            import readline  # noqa: F401, as importing it gives `input` line editing and history
        clear = f" {CLEAR} starts a new chat." if chat else ""
        echo(f"Ctrl-C stops an answer, and Ctrl-D quits.{clear}", file=sys.stderr)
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
