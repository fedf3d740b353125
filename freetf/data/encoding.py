"""From documents to token ids: plain text a bounded piece at a time, and examples whole."""

import codecs
import io
import itertools
import json
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from freetf.data.chat import ChatTemplate
from freetf.data.config import DataConfig
from freetf.data.prompts import completion_ids
from freetf.data.readers.conversations import plain_text
from freetf.data.readers.records import MAX_RECORD_CHARS
from freetf.data.sharing import own_cores
from freetf.data.split import Part, Span
from freetf.data.tokenizer import encode_text, parsing_markers, plain_copy, splits_at_word_ends
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig

RULES_VERSION = "3"  # of the rules that split, mark and mask the data; a run's fingerprint holds it
# The bits of a token's flags. An example brings its own markers, so no id can tell where it begins.
UNSCORED, OPENS = 1, 2
BATCH_BYTES_PER_CORE = 1 << 18
_BLOCK_TOKENS = 1 << 16
# The tokenizer is a quarter slower on texts of 32 KiB, and shorter pieces spend more on their cuts.
PIECE_BYTES = 1 << 13
_CONTEXT_CHARS = 64
_SEARCH_BYTES = 1 << 11
_CUTS_TO_TRY = 8
# The end of a word. Within a word, or a run of spaces, a merge may depend on text far away.
_CUT = re.compile(r"(?<=[^\W_])[^\w']|(?<=\S)\s|(?<=\n)\S")
_WORD_END = re.compile(rb"[!-~][ \n]")


class Encoding(NamedTuple):
    """How a corpus is turned into ids."""

    tokenizer: Tokenizer
    eos_id: int
    start_id: int | None  # the BOS before each document; None if only an EOS stands between them
    chat: ChatTemplate | None
    encoders: Mapping[str, "Encoder"]  # of each source


def choose_encoding(
    config: DataConfig,
    kinds: Mapping[str, str],
    tokenizer: Tokenizer,
    eos_id: int,
    model: FreeTransformerConfig,
) -> Encoding:
    """The markers and the chat template with which the `model` gets each source, whose kind is in `kinds`."""
    rendered = {name for name, source in config.parts().items() if source.parse_markers}
    pairs = {name for name, kind in kinds.items() if kind == "pair"}
    templated = {name for name, kind in kinds.items() if kind == "chat"}
    if templated or model.chat_template:  # A chat model gets pairs as its turns.
        templated |= pairs - rendered
    chat = None
    if templated:
        ends = [eos_id, *model.end_ids]
        chat = ChatTemplate(tokenizer, model.chat_template, model.chat_variables, ends, model.start_id)
    start_id = None if model.start_id == eos_id else model.start_id  # An EOS precedes each document anyway.
    starts = dict.fromkeys(kinds, start_id)
    # Prompts get the EOS that stands between the other documents, so rendered pairs get it too.
    others = kinds.keys() - templated - (pairs & rendered)
    if start_id is None and any(kinds[name] != "labelled" for name in others):
        starts |= dict.fromkeys(pairs & rendered, eos_id)
    encoders = {
        name: Encoder(
            kind, tokenizer, eos_id, starts[name], chat if name in templated else None, name in rendered
        )
        for name, kind in kinds.items()
    }
    return Encoding(tokenizer, eos_id, start_id, chat, encoders)


class Block(NamedTuple):
    """Consecutive tokens of a stream."""

    ids: np.ndarray  # (n,)
    flags: np.ndarray  # (n,) bytes of UNSCORED and OPENS


class Piece(NamedTuple):
    """A stretch of one document's prompt or body, which can be tokenized by itself."""

    # The text just before. It is encoded too, and its ids dropped: many tokenizers treat the start
    # of their input specially, by adding a space for example.
    context: str
    text: str
    is_prompt: bool
    opens: bool  # whether its document begins here
    closes: bool  # whether its document ends here


@dataclass
class Encoder:
    """Turns one source's documents into ids, with their markers and their loss mask."""

    kind: str
    tokenizer: Tokenizer
    eos_id: int
    start_id: int | None
    chat: ChatTemplate | None  # the template that the documents go through
    rendered: bool  # whether a marker's name in the text is that marker

    @property
    def marked(self) -> bool:
        """Whether the documents bring their own markers, so that flags must tell where each begins."""
        return self.kind in ("chat", "labelled") or (self.kind == "pair" and bool(self.rendered or self.chat))

    def settings(self) -> list[object]:
        """All that decides the ids, beside the tokenizer. It is part of the shards' key."""
        found: list[object] = [] if self.start_id is None else [self.start_id]
        if self.rendered or self.chat or self.kind not in ("text", "pair"):
            found += [self.kind, self.rendered, self.chat.digest if self.chat else None]
        return [*found, RULES_VERSION] if self.kind in ("pair", "chat") else found

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if max(self.tokenizer.get_vocab().values()) < 1 << 16 else "<u4")

    def blocks(self, part: Part, start: int, end: int) -> Generator[Block, None, None]:
        """The tokens of the part between two byte offsets, each between documents or from `next_cut`."""
        # With two batches in flight, the tokenizer's threads stay busy while Python reads and writes.
        with part.store.text.open() as file, ThreadPoolExecutor(2) as pool:
            if self.marked or self.kind == "ids":
                yield from self._example_blocks(file, part.spans(start, end))
                return
            pending: deque[Future[Block]] = deque()
            for batch in _batches(_pieces(file, part.spans(start, end), self._text_tokenizer, start, end)):
                pending.append(pool.submit(self._encode_pieces, batch))
                if len(pending) > 2:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def encode_alone(self, prompt: bytes, body: bytes) -> tuple[np.ndarray, np.ndarray]:
        """The (n,) ids and the (n,) loss mask of a stream that has only this document."""
        file, span = io.BytesIO(prompt + body), Span(0, len(prompt), len(prompt) + len(body))
        if self.marked or self.kind == "ids":
            blocks = self._example_blocks(file, [span])
        else:
            pieces = _pieces(file, [span], self._text_tokenizer, 0, span.end)
            blocks = map(self._encode_pieces, _batches(pieces))
        ids, flags = map(np.concatenate, zip(*blocks, strict=True))
        scored = (flags & UNSCORED == 0) | (self.kind == "ids")  # A stream of bare ids stores no flags.
        if self.marked:
            return ids, scored
        if self.start_id is None:  # The EOS of the document before it opens this one.
            return np.append(self.eos_id, ids), np.append(False, scored)
        return ids, scored & (ids != self.start_id)

    def next_cut(self, part: Part, near: int, stop: int) -> int:
        """The first offset from `near` on at which a document that ends at `stop` can be tokenized in two."""
        with part.store.text.open() as file:
            return _cut(file, self._text_tokenizer, near, stop, near)

    def _encode_pieces(self, batch: Sequence[Piece]) -> Block:
        # One call: a second would queue behind another thread's batch, and then both threads would be idle.
        texts = [piece.context + piece.text for piece in batch]
        everything = encode_text(self._text_tokenizer, texts + [one.context for one in batch if one.context])
        encoded, contexts = everything[: len(batch)], iter(everything[len(batch) :])
        for i, piece in enumerate(batch):
            if piece.context:
                context = next(contexts)
                if encoded[i][: len(context)] == context:
                    del encoded[i][: len(context)]
                else:
                    encoded[i] = self._ids_after_join(
                        piece, encoded[i - 1] if i and batch[i - 1].is_prompt else []
                    )
            ids = encoded[i]
            # Rendered text that has these markers itself does not get them twice.
            if (
                piece.opens
                and self.start_id is not None
                and not (self.rendered and ids[:1] == [self.start_id])
            ):
                ids.insert(0, self.start_id)
            if piece.closes and not (self.rendered and ids[-1:] == [self.eos_id]):
                ids.append(self.eos_id)
        lengths = [len(ids) for ids in encoded]
        joined = np.fromiter(itertools.chain.from_iterable(encoded), self.dtype, sum(lengths))
        return Block(joined, np.repeat([piece.is_prompt for piece in batch], lengths))

    def _ids_after_join(self, piece: Piece, prompt: list[int]) -> list[int]:
        """The piece's ids where a token would span its start. The ids of the `prompt` before it stay."""
        return completion_ids(self._text_tokenizer, piece.context, piece.text)

    def _example_blocks(self, file: IO[bytes], spans: Iterable[Span]) -> Iterator[Block]:
        ids: list[int] = []
        flags = []
        for start, body, end in spans:
            file.seek(start)
            more, scored = self.encode_example(file.read(end - start), body - start)
            flags.append(np.where(scored, 0, UNSCORED).astype(np.uint8))
            flags[-1][0] = UNSCORED | OPENS
            ids += more
            if len(ids) >= _BLOCK_TOKENS:
                yield Block(np.array(ids, self.dtype), np.concatenate(flags))
                ids, flags = [], []
        if ids:
            yield Block(np.array(ids, self.dtype), np.concatenate(flags))

    def encode_example(self, stored: bytes, prompt_bytes: int = 0) -> tuple[list[int], np.ndarray]:
        """The (n,) ids of a whole stored document, and (n,) flags that are True on those to score."""
        if self.kind == "pair":
            prompt, completion = stored[:prompt_bytes].decode(), stored[prompt_bytes:].decode()
            if self.chat is None:
                return self._encode_rendered_pair(prompt, completion)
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
        closing = [] if ids[-1] == self.eos_id else [self.eos_id]
        ids = [*self._opening(ids), *ids, *closing]
        return ids, np.ones(len(ids), dtype=bool)

    def _encode_rendered_pair(self, prompt: str, completion: str) -> tuple[list[int], np.ndarray]:
        ids, prompt_length = self._pair_ids(prompt, completion)
        opening = [self.eos_id] if not prompt and self.start_id is None else self._opening(ids)
        closed = (prompt + completion).rstrip().endswith(str(self.tokenizer.id_to_token(self.eos_id)))
        ids = [*opening, *ids] if closed else [*opening, *ids, self.eos_id]
        return ids, np.arange(len(ids)) >= len(opening) + prompt_length

    def _pair_ids(self, prompt: str, completion: str) -> tuple[list[int], int]:
        """The ids of a rendered pair, and how many of them are the prompt's."""
        (given,) = encode_text(self._text_tokenizer, [prompt])
        return given + completion_ids(self._text_tokenizer, prompt, completion), len(given)

    def _opening(self, ids: list[int]) -> list[int]:
        """The BOS, unless there is none or the ids begin with it."""
        return [] if self.start_id is None or ids[:1] == [self.start_id] else [self.start_id]

    @cached_property
    def _vocabulary(self) -> set[int]:
        return set(self.tokenizer.get_vocab().values())

    @cached_property
    def _text_tokenizer(self) -> Tokenizer:
        return plain_copy(parsing_markers(self.tokenizer) if self.rendered else self.tokenizer)


def _pieces(
    file: IO[bytes], spans: Iterable[Span], tokenizer: Tokenizer, offset: int, until: int
) -> Iterator[Piece]:
    """The documents' text between two offsets, in pieces of about PIECE_BYTES."""
    by_words = splits_at_word_ends(tokenizer)
    for span in spans:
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


def _batches(items: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Enough pieces at a time for all cores. A batch never ends with a prompt."""
    batch: list[Piece] = []
    size, full = 0, BATCH_BYTES_PER_CORE * own_cores()
    for piece in items:
        batch.append(piece)
        size += len(piece.text) + 64  # A piece takes memory, however short.
        if size >= full and not piece.is_prompt:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _read(file: IO[bytes], start: int, end: int) -> tuple[int, str]:
    """The whole characters within [start, end), and the offset of the first."""
    file.seek(start)
    raw = file.read(end - start)
    whole = raw.lstrip(bytes(range(0x80, 0xC0)))
    return start + len(raw) - len(whole), codecs.utf_8_decode(whole, "strict", False)[0]


def _word_end(file: IO[bytes], near: int, stop: int) -> int | None:
    """The offset after the first ASCII word that ends soon after `near`."""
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
