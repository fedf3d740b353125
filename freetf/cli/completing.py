"""What `freetf generate` does once it has a model: it answers prompts, in batches or as they are typed."""

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain, islice
from typing import Any

from tokenizers import Tokenizer

from freetf.cli.prompts import Prompt
from freetf.console import echo
from freetf.data.prompts import PromptEncoder
from freetf.devices import explaining_memory
from freetf.errors import UserError
from freetf.inference.generation import Completion, Sampler, Writer
from freetf.inference.steering import Steering, save_latents
from freetf.model.transformer import FreeTransformer

log = logging.getLogger(__name__)

NEW_TOKENS, CHAT_TOKENS = 100, 512
CLEAR = "/clear"


class Completer:
    """Prints the samples that `options` ask for. `prompts` tell whether this is a chat."""

    def __init__(
        self,
        model: FreeTransformer,
        tokenizer: Tokenizer,
        options: Namespace,
        steering: Steering,
        prompts: list[Prompt],
    ) -> None:
        self.model, self.tokenizer, self.options, self.steering = model, tokenizer, options, steering
        self.encoder = PromptEncoder(model.config, tokenizer, options.raw, options.parse_markers)
        contents = [self._arguments(prompt)[0] for prompt in prompts]
        self.chat = any(map(self.encoder.is_chat, contents))
        self.writer = Writer(
            model,
            tokenizer,
            Sampler.of(model.config, options.temperature, options.top_k, options.top_p),
            options.max_new_tokens or (CHAT_TOKENS if self.chat else NEW_TOKENS),
            [] if options.ignore_eos else self.encoder.end_ids(contents),
            options.stop,
            options.seed,
        )

    def in_batches(self, prompts: list[Prompt], size: int | None, as_json: bool) -> None:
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
            start, ids = self._encode(Prompt.of(line))
        else:
            earlier, history = history, self._fitted([*history, {"role": "user", "content": line}])
            start, ids = self._encode(Prompt({"messages": history}, {}))
            if len(history) <= len(earlier):
                log.warning("the model's context is full, so it forgets the oldest turns.")
        (completion,) = self._complete([ids], self.steering, None if self.options.json else start)
        if self.options.json:
            echo(json.dumps({"prompt": line} | asdict(completion)))
        self._warn_if_cut({completion.finish})
        return [*history, {"role": "assistant", "content": completion.text}] if self.chat else []

    def _fitted(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        """Without as many of the oldest exchanges as it takes to leave the answer room."""
        self._encode(Prompt({"messages": turns[-1:]}, {}))  # refuses a line that is too long by itself
        context, kept = self.model.config.max_seq_len, turns
        room = max(context - self.writer.max_new_tokens, context * 3 // 4)
        while (
            len(kept) > 1
            and len(self.encoder.encode(self._arguments(Prompt({"messages": kept}, {}))[0])) > room
        ):
            kept = kept[2:]
        return kept

    def _arguments(self, prompt: Prompt) -> tuple[Any, dict[str, Any]]:
        """The text or the messages, and what else the chat template gets."""
        asked = prompt.asked(self.options.chat, self.options.system)
        if isinstance(asked, str):
            return asked, {}
        return asked["messages"], {name: value for name, value in asked.items() if name != "messages"}

    def _encode(self, prompt: Prompt) -> tuple[str, list[int]]:
        """The text to print before the prompt's samples, and its ids."""
        content, template = self._arguments(prompt)
        try:
            ids = self.encoder.encode(content, self.model.config.max_seq_len, **template)
        except UserError as error:
            raise UserError(f"{prompt.place}: {error}" if prompt.place else str(error)) from error
        return "" if self.encoder.is_chat(content) else content, ids

    def _complete(self, ids: list[list[int]], steering: Steering, start: str | None) -> list[Completion]:
        """With a `start`, prints that and then the one sample as it is written."""
        unprinted = [start]  # it waits for the first piece, so that an error prints alone

        def stream(row: int, piece: str) -> None:
            echo(unprinted.pop() if unprinted else "", piece, sep="", end="")

        several = "--num-samples or --batch-size" if self.options.num_samples > 1 else "--batch-size"
        cure = (
            f"lower {several} or --max-new-tokens"
            if len(ids) > 1
            else "lower --max-new-tokens, or shorten the prompt"
        )
        with explaining_memory(cure):
            found = self.writer.complete(ids, steering, None if start is None else stream)
        if start is not None:
            stream(0, "\n")
        return found

    def _warn_if_cut(self, finishes: set[str]) -> None:
        if "context" in finishes:
            log.warning(
                f"stopped early: the model's context of {self.model.config.max_seq_len} tokens is full."
            )
        if "length" in finishes and self.chat and not self.options.ignore_eos:
            log.warning(f"an answer was cut at {self.writer.max_new_tokens} tokens: raise --max-new-tokens.")


def _typed_lines(chat: bool) -> Iterator[str]:
    mark = "> " if sys.stdin.isatty() else ""
    if mark:
        with suppress(ImportError):
            import readline  # noqa: F401, as importing it gives `input` line editing and history
        echo(
            "Ctrl-C stops an answer, and Ctrl-D quits." + f" {CLEAR} starts a new chat." * chat,
            file=sys.stderr,
        )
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
