"""The token stream on disk, as raw little-endian ids in shards with a manifest: its reader and writer."""

import bisect
import functools
import itertools
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from freetf.data.cache_folder import FORMAT_VERSION, has_size, read_note, write_note
from freetf.data.chat import ChatTemplate
from freetf.data.examples import OPENS, UNSCORED, Examples
from freetf.data.pieces import Piece, encode_pieces, pieces
from freetf.data.split import Part
from freetf.data.tokenizer import parsing_markers, plain_copy
from freetf.errors import UserError
from freetf.progress import progress
from freetf.storage import replacing

MANIFEST = "manifest.json"
SHARD_TOKENS = 1 << 26
BATCH_BYTES_PER_CORE = 1 << 18


def shard_path(folder: Path, number: int, kind: str) -> Path:
    """`kind` is "tokens", or "prompt" for the flags that go with them."""
    return folder / f"{number:06d}.{kind}"


def intact_shards(folder: Path, manifest: dict[str, Any]) -> list[dict[str, int]]:
    """The manifest's shards, up to the first that is missing or has the wrong size."""
    widths = {"tokens": np.dtype(manifest["dtype"]).itemsize} | ({"prompt": 1} if manifest["pairs"] else {})
    for number, shard in enumerate(manifest["shards"]):
        if not all(has_size(shard_path(folder, number, k), shard["tokens"] * w) for k, w in widths.items()):
            return manifest["shards"][:number]
    return manifest["shards"]


def is_complete(folder: Path) -> bool:
    manifest = read_note(folder / MANIFEST)
    return bool(manifest and manifest["complete"] and intact_shards(folder, manifest) == manifest["shards"])


@functools.lru_cache(maxsize=128)  # Each map holds a file descriptor.
def mapped(path: Path, dtype: str) -> np.ndarray:
    return np.memmap(path, dtype=dtype, mode="r").view(np.ndarray)


class TokenStream:
    """A marker, then each document followed by a marker. Pickles as a few numbers and a path.

    With a `start_id`, that comes before each document, and takes the place of the first marker. A `marked`
    stream has no markers but the documents' own, and a flag on the first token of each.
    """

    def __init__(self, folder: Path) -> None:
        manifest = read_note(folder / MANIFEST)
        if not manifest or manifest.get("format_version") != FORMAT_VERSION or not is_complete(folder):
            raise UserError(f"{folder} holds no complete shards of format {FORMAT_VERSION}. Delete it.")
        mapped.cache_clear()  # A shard may have been rebuilt since it was mapped.
        self.folder = folder
        self.pairs: bool = manifest["pairs"]
        self.marked: bool = manifest.get("marked", False)
        self.eos_id: int = manifest["eos_id"]
        self.start_id: int | None = manifest.get("start_id")
        self._dtype: str = manifest["dtype"]
        self._starts = [0, *itertools.accumulate(shard["tokens"] for shard in manifest["shards"])]

    def __len__(self) -> int:
        return self._starts[-1]

    def ids(self, start: int, end: int) -> np.ndarray:
        """(end - start,) token ids."""
        return self._read("tokens", self._dtype, start, end)

    def is_prompt(self, start: int, end: int) -> np.ndarray:
        """(end - start,) bool."""
        return self._flag(UNSCORED, start, end) if self.pairs else np.zeros(end - start, dtype=bool)

    def opens(self, start: int, end: int) -> np.ndarray:
        """(end - start,) bool, True on each document's first token. Only for a marked stream."""
        return self._flag(OPENS, start, end)

    def _flag(self, bit: int, start: int, end: int) -> np.ndarray:
        return self._read("prompt", "u1", start, end) & bit != 0

    def _read(self, kind: str, dtype: str, start: int, end: int) -> np.ndarray:
        parts = []
        while start < end:
            number = bisect.bisect_right(self._starts, start) - 1
            origin = self._starts[number]
            stop = min(end, self._starts[number + 1])
            parts.append(mapped(shard_path(self.folder, number, kind), dtype)[start - origin : stop - origin])
            start = stop
        return np.concatenate(parts)


class _Encoded(NamedTuple):
    ids: np.ndarray
    flags: np.ndarray  # a byte for each id
    end: int  # byte offset in the store


def write_shards(
    folder: Path,
    title: str,
    part: Part,
    tokenizer: Tokenizer,
    eos_id: int,
    budget: int | None,
    start_id: int | None = None,
    chat: ChatTemplate | None = None,
    rendered: bool = False,
) -> None:
    """Fill `folder` with the part's tokens, or about the first `budget`, from where an earlier try stopped.

    In `rendered` text a marker's name is that marker. The caller holds the lock.
    """
    kind, examples = part.store.kind, None
    if kind != "text" and (kind != "pair" or rendered):
        examples = Examples(kind, tokenizer, eos_id, start_id, chat)
    pairs, marked = kind not in ("text", "ids"), bool(examples and examples.marked)
    start_id = None if marked else start_id
    folder.mkdir(exist_ok=True)
    dtype = np.dtype("<u2" if max(tokenizer.get_vocab().values()) < 1 << 16 else "<u4")
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "dtype": dtype.str,
        "eos_id": eos_id,
        "pairs": pairs,
        "complete": False,
        "shards": [],
    } | ({} if start_id is None else {"start_id": start_id})
    manifest |= {"marked": True} if marked else {}
    shards = manifest["shards"] = intact_shards(folder, read_note(folder / MANIFEST) or manifest)
    offset = shards[-1]["text_end"] if shards else 0
    if examples is None:
        plain = plain_copy(parsing_markers(tokenizer) if rendered else tokenizer)
        encoded = _encode(part, plain, eos_id, start_id, dtype, offset, rendered)
    else:
        encoded = (_Encoded(*block) for block in examples.blocks(part, dtype, offset))
    with progress(title, part.store.size, announce=True) as show, closing(encoded):
        blocks: Iterator[_Encoded] = encoded
        if not shards and start_id is None and not marked:
            blocks = itertools.chain([_Encoded(np.array([eos_id], dtype), np.array([False]), 0)], blocks)
        if budget is not None:
            room = budget + 1 - sum(shard["tokens"] for shard in shards)
            blocks = _limit(blocks, max(1, room), None if marked else eos_id, pairs, part.store.size)
        for first in blocks:
            shard = {
                "tokens": 0,
                "documents": 0 if shards or start_id is not None or marked else -1,
                "text_end": 0,
            }
            with ExitStack() as stack:
                kinds = ("tokens", "prompt") if pairs else ("tokens",)
                partials = [replacing(shard_path(folder, len(shards), kind), locked=True) for kind in kinds]
                files = [stack.enter_context(stack.enter_context(p).open("wb")) for p in partials]
                for block in itertools.chain([first], blocks):
                    for file, array in zip(files, (block.ids, block.flags), strict=False):
                        file.write(array.tobytes())
                    shard["tokens"] += len(block.ids)
                    shard["documents"] += int(
                        (block.flags & OPENS != 0 if marked else block.ids == eos_id).sum()
                    )
                    shard["text_end"] = block.end
                    show(block.end, f"{block.end / 1e6:,.0f} MB")
                    if shard["tokens"] >= SHARD_TOKENS:
                        break
            shards.append(shard)
            write_note(folder / MANIFEST, manifest)
    write_note(folder / MANIFEST, manifest | {"complete": True})


def _batches(items: Iterable[Piece]) -> Iterator[list[Piece]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    batch: list[Piece] = []
    size = 0
    for piece in items:
        batch.append(piece)
        size += len(piece.text) + 64  # A piece takes memory, however short.
        if size >= BATCH_BYTES_PER_CORE * cores and not piece.is_prompt:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(
    part: Part,
    tokenizer: Tokenizer,
    eos_id: int,
    start_id: int | None,
    dtype: np.dtype,
    offset: int,
    rendered: bool,
) -> Generator[_Encoded, None, None]:
    def work(batch: list[Piece]) -> _Encoded:
        return _Encoded(*encode_pieces(tokenizer, batch, eos_id, dtype, start_id, rendered), batch[-1].end)

    # With two batches in flight, the tokenizer's threads stay busy while Python reads and writes.
    with ThreadPoolExecutor(2) as pool:
        pending: deque[Future[_Encoded]] = deque()
        for batch in _batches(pieces(part, tokenizer, offset)):
            pending.append(pool.submit(work, batch))
            if len(pending) > 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _limit(
    blocks: Iterable[_Encoded], room: int, eos_id: int | None, pairs: bool, size: int
) -> Iterator[_Encoded]:
    """The first `room` tokens, the last made a marker. A pair is not cut, but kept to its end.

    A marked stream has no `eos_id`, and each of its blocks ends with a document.
    """
    for ids, flags, end in blocks:
        if len(ids) < room:
            yield _Encoded(ids, flags, end)
            room -= len(ids)
            continue
        if eos_id is None:
            room += int(np.append(flags[room:] & OPENS, OPENS).argmax())
            yield _Encoded(ids[:room], flags[:room], size)
            return
        if pairs:
            markers = room - 1 + np.flatnonzero(ids[room - 1 :] == eos_id)
            if not len(markers):
                yield _Encoded(ids, flags, end)
                room = 1
                continue
            room = int(markers[0]) + 1
        ids[room - 1] = eos_id
        yield _Encoded(ids[:room], flags[:room], size)  # No text is left for a later attempt.
        return
