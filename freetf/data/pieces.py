"""Tokenizing documents a bounded piece at a time, with the ids that they would get whole."""

import codecs
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from freetf.data.prompts import completion_ids
from freetf.data.readers.records import MAX_RECORD_CHARS
from freetf.data.split import Part
from freetf.data.tokenizer import encode_text, split_at_join, splits_at_word_ends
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
