"""Tokenizing the documents that are encoded whole: conversations, rows of ids, and pairs with markers."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from freetf.data.chat import ChatTemplate
from freetf.data.prompts import completion_ids
from freetf.data.readers.conversations import plain_text
from freetf.data.split import Part
from freetf.data.tokenizer import encode_text, parsing_markers
from freetf.errors import UserError

# The bits of a token's flags. An example brings its own markers, so no id can tell where it begins.
UNSCORED, OPENS = 1, 2
_BLOCK_TOKENS = 1 << 16


@dataclass
class Examples:
    """Encodes the documents of a store of this `kind`; with `chat`, through that template."""

    kind: str
    tokenizer: Tokenizer
    eos_id: int
    start_id: int | None
    chat: ChatTemplate | None
    earlier: bool = False  # as in `Shards`

    @property
    def marked(self) -> bool:
        """Whether flags divide its stream. Ids without labels are packed between markers, as texts are."""
        return self.kind != "ids"

    def blocks(
        self, part: Part, dtype: np.dtype, offset: int, until: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """(n,) ids and (n,) flags of the whole documents between two byte offsets."""
        ids: list[int] = []
        flags = []
        with part.store.text.open() as file:
            for start, body, end in part.spans(offset, until):
                file.seek(start)
                more, scored = self.encode(file.read(end - start), body - start)
                flags.append(np.where(scored, 0, UNSCORED).astype(np.uint8))
                flags[-1][0] = UNSCORED | OPENS
                ids += more
                if len(ids) >= _BLOCK_TOKENS:
                    yield np.array(ids, dtype), np.concatenate(flags)
                    ids, flags = [], []
        if ids:
            yield np.array(ids, dtype), np.concatenate(flags)

    def encode(self, stored: bytes, prompt_bytes: int = 0) -> tuple[list[int], np.ndarray]:
        """(n,) ids, and (n,) flags that are True on those to score."""
        if self.kind == "pair":
            prompt, completion = stored[:prompt_bytes].decode(), stored[prompt_bytes:].decode()
            if self.chat is None:
                return self._pair(prompt, prompt + completion)
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
            example: dict[str, Any] = {"messages": turns}
        else:
            example = json.loads(stored)
        if self.chat is not None:
            try:
                return self.chat.encode(**example)
            except UserError as error:
                text = plain_text(stored) if self.kind == "chat" else stored.decode()
                raise UserError(f"In the conversation {text[:60]!r}, {error}") from error
        ids = example["ids"]
        if not self._vocabulary.issuperset(ids):
            raise UserError(
                f"The data has the id {min(set(ids) - self._vocabulary)}, which is not among the tokenizer's "
                f"{len(self._vocabulary):,} tokens. Set data.tokenizer to the one that made the ids."
            )
        if self.kind == "labelled":
            return ids, np.searchsorted(example["edges"], np.arange(len(ids)), side="right") % 2 == 1
        if self.start_id is None and len(ids) > 1 and ids[0] == self.eos_id:
            ids = ids[1:]  # The stream has this marker before each document.
        ids = [*self._opening(ids, self.start_id), *ids, *[self.eos_id] * (ids[-1] != self.eos_id)]
        return ids, np.ones(len(ids), dtype=bool)

    def _pair(self, prompt: str, text: str) -> tuple[list[int], np.ndarray]:
        if self.earlier:
            encoding = self._parser.encode(text, add_special_tokens=False)
            ids, scored = encoding.ids, [end > len(prompt) for _, end in encoding.offsets]
        else:
            (given,), rest = (
                encode_text(self._parser, [prompt]),
                completion_ids(self._parser, prompt, text[len(prompt) :]),
            )
            ids, scored = given + rest, [False] * len(given) + [True] * len(rest)
        opening = self._opening(ids, self.start_id) or [self.eos_id] * (not prompt and self.start_id is None)
        end_marker = str(self.tokenizer.id_to_token(self.eos_id))
        closing = [self.eos_id] * (not text.rstrip().endswith(end_marker))
        return [*opening, *ids, *closing], np.array([False] * len(opening) + scored + [True] * len(closing))

    @staticmethod
    def _opening(ids: list[int], marker: int | None) -> list[int]:
        return [] if marker is None or ids[:1] == [marker] else [marker]

    @cached_property
    def _vocabulary(self) -> set[int]:
        return set(self.tokenizer.get_vocab().values())

    @cached_property
    def _parser(self) -> Tokenizer:
        return parsing_markers(self.tokenizer)
