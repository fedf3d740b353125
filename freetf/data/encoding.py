"""From documents to ids: plain text a bounded piece at a time, and examples whole."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from freetf.data.chat import ChatTemplate
from freetf.data.prompts import completion_ids
from freetf.data.readers.conversations import plain_text
from freetf.data.readers.records import MAX_RECORD_CHARS
from freetf.data.split import Part
from freetf.data.tokenizer import encode_text, parsing_markers, split_at_join, splits_at_word_ends
from freetf.errors import UserError

# The tokenizer is a quarter slower on texts of 32 KiB, and shorter pieces spend more on their cuts.
PIECE_BYTES = 1 << 13
_CONTEXT_CHARS = 64
_SEARCH_BYTES = 1 << 11
_CUTS_TO_TRY = 8
# The end of a word. Within a word, or a run of spaces, a merge may depend on text far away.
_CUT = re.compile(r"(?<=[^\W_])[^\w']|(?<=\S)\s|(?<=\n)\S")
_WORD_END = re.compile(rb"[!-~][ \n]")


class Piece(NamedTuple):
    # The text just before. It is encoded too, and its ids dropped: many tokenizers treat the start
    # of their input specially, by adding a space for example.
    context: str
    text: str
    is_prompt: bool
    opens: bool  # whether its document begins here
    closes: bool  # whether its document ends here


def pieces(part: Part, tokenizer: Tokenizer, offset: int, until: int) -> Iterator[Piece]:
    """The part's text between two offsets, each of which lies between documents or is from `cut_from`."""
    by_words = splits_at_word_ends(tokenizer)
    with part.store.text.open() as file:
        for span in part.spans(offset, until):
            at, afresh = max(span.start, offset), False
            while at < min(span.end, until):
                stop = span.body if at < span.body else min(span.end, until)
                end, safe = stop, None
                if stop - at > PIECE_BYTES:
                    safe = _word_end(file, at + PIECE_BYTES // 2, stop) if by_words else None
                    end = safe or _cut(file, tokenizer, at + PIECE_BYTES, stop, at)
                context = ""
                if at > span.start and not afresh:
                    context = _read(file, max(span.start, at - 4 * _CONTEXT_CHARS), at)[1][-_CONTEXT_CHARS:]
                file.seek(at)
                text = file.read(end - at).decode()
                yield Piece(context, text, at < span.body, at == span.start, end == span.end)
                at, afresh = end, safe is not None


def cut_from(part: Part, tokenizer: Tokenizer, near: int, stop: int) -> int:
    """The first offset from `near` on at which a document that ends at `stop` can be tokenized in two."""
    with part.store.text.open() as file:
        return _cut(file, tokenizer, near, stop, near)


def _read(file: IO[bytes], start: int, end: int) -> tuple[int, str]:
    """The whole characters within [start, end), and the offset of the first."""
    file.seek(start)
    raw = file.read(end - start)
    whole = raw.lstrip(bytes(range(0x80, 0xC0)))
    return start + len(raw) - len(whole), codecs.utf_8_decode(whole, "strict", False)[0]


def _word_end(file: IO[bytes], near: int, stop: int) -> int | None:
    file.seek(near)
    match = _WORD_END.search(file.read(min(_SEARCH_BYTES, stop - near)))
    return near + match.start() + 1 if match else None


def _cut(file: IO[bytes], tokenizer: Tokenizer, near: int, stop: int, start: int) -> int:
    """The first offset from `near` on at which the text that follows leaves earlier ids as they are."""
    for at in range(near, stop, _SEARCH_BYTES):
        if at - start > MAX_RECORD_CHARS:
            raise UserError(
                f"A document runs for over {MAX_RECORD_CHARS >> 20} MiB without a break between words. "
                "Remove it, or break it into lines."
            )
        origin, text = _read(file, at, min(stop, at + _SEARCH_BYTES))
        for match in itertools.islice(_CUT.finditer(text, _CONTEXT_CHARS), _CUTS_TO_TRY):
            i = match.start()
            before, after = text[i - _CONTEXT_CHARS : i], text[i : i + _CONTEXT_CHARS]
            alone, joined = (
                tokenizer.encode(sample, add_special_tokens=False).ids for sample in (before, before + after)
            )
            if len(after) == _CONTEXT_CHARS and joined[: len(alone)] == alone:
                return origin + len(text[:i].encode())
    return stop


def encode_pieces(
    tokenizer: Tokenizer,
    batch: Sequence[Piece],
    eos_id: int,
    dtype: np.dtype,
    start_id: int | None = None,
    rendered: bool = False,
    earlier: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """(n,) ids, with the markers around each document, and (n,) flags that are True on prompts.

    A `rendered` text that has these markers itself does not get them twice. `earlier` is as in `Shards`.
    """
    # One call: a second would queue behind another thread's batch, and then both threads would be idle.
    texts = [piece.context + piece.text for piece in batch]
    everything = encode_text(tokenizer, texts + [piece.context for piece in batch if piece.context])
    encoded, contexts = everything[: len(batch)], iter(everything[len(batch) :])
    for i, piece in enumerate(batch):
        if piece.context:
            known = next(contexts)
            if encoded[i][: len(known)] == known:
                del encoded[i][: len(known)]
            elif not earlier:
                encoded[i] = completion_ids(tokenizer, piece.context, piece.text)
            else:
                prompt = encoded[i - 1] if i and batch[i - 1].is_prompt else []
                encoded[i] = _after_prompt(tokenizer, piece.text, prompt, known, encoded[i])
        if piece.opens and start_id is not None and not (rendered and encoded[i][:1] == [start_id]):
            encoded[i].insert(0, start_id)
        if piece.closes and not (rendered and encoded[i][-1:] == [eos_id]):
            encoded[i].append(eos_id)
    lengths = [len(ids) for ids in encoded]
    ids = np.fromiter(itertools.chain.from_iterable(encoded), dtype, sum(lengths))
    return ids, np.repeat([piece.is_prompt for piece in batch], lengths)


def _after_prompt(
    tokenizer: Tokenizer, text: str, prompt: list[int], known: list[int], joined: list[int]
) -> list[int]:
    """The ids of a completion, where a token would span the join. `known` are those of the prompt's end."""
    (apart,) = encode_text(tokenizer, [text])  # Generation, too, starts afresh there.
    kept, ids = split_at_join(tokenizer, known, apart, joined)
    if not (spanned := known[kept:]) or prompt[-len(spanned) :] != spanned:
        return apart
    del prompt[-len(spanned) :]
    return ids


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
