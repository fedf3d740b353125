"""The token stream on disk: raw little-endian ids in shards with a manifest, and how they are written."""

import bisect
import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from freetf.data.cache import (
    FORMAT_VERSION,
    CheckedFile,
    DamageError,
    build_once,
    find,
    read_note,
    write_note,
    writing_cache,
    writing_checked,
)
from freetf.data.chat import ChatTemplate
from freetf.data.encoding import OPENS, UNSCORED, Examples, Piece, cut_from, encode_pieces, pieces
from freetf.data.sharing import Note, Show, lock_of, own_cores, share
from freetf.data.split import Part
from freetf.data.tokenizer import parsing_markers, plain_copy
from freetf.errors import UserError

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
_SCANNED_TOKENS = 1 << 27


def shard_path(folder: Path, number: int, kind: str) -> Path:
    """`kind` is "tokens", or "prompt" for the flags that go with them."""
    return folder / f"{number:06d}.{kind}"


def shard_files(
    folder: Path, manifest: Mapping[str, Any], number: int, shard: Mapping[str, int]
) -> list[CheckedFile]:
    """The ids, and the flags if there are any."""
    widths = {"tokens": np.dtype(manifest["dtype"]).itemsize} | ({"prompt": 1} if manifest["pairs"] else {})
    return [
        CheckedFile(shard_path(folder, number, kind), shard["tokens"] * width, manifest["format_version"] > 1)
        for kind, width in widths.items()
    ]


def is_complete(folder: Path) -> bool:
    """Whether every file is there at its full size."""
    manifest = read_note(folder / MANIFEST)
    return bool(manifest and manifest["complete"]) and all(
        file.exists()
        for number, shard in enumerate(manifest["shards"])
        for file in shard_files(folder, manifest, number, shard)
    )


def is_plausible(folder: Path, highest_id: int) -> bool:
    """As much of a check as shards of version 1 allow, if they are small enough to be read whole."""
    manifest = read_note(folder / MANIFEST)
    if sum(shard["tokens"] for shard in manifest["shards"]) > _SCANNED_TOKENS:
        return True
    for number, shard in enumerate(manifest["shards"]):
        ids = np.memmap(shard_path(folder, number, "tokens"), manifest["dtype"], "r")
        markers = shard["documents"] + (number == 0 and "start_id" not in manifest)
        if ids.max() > highest_id or np.count_nonzero(ids == manifest["eos_id"]) != markers:
            return False
    return True


def _refuse(number: int, error: DamageError) -> None:
    raise DamageError(f"{error} Run the command again, which rebuilds it.") from error


class TokenStream:
    """A marker, then each document followed by a marker. Pickles without its tokens.

    With a `start_id`, that comes before each document, and takes the place of the first marker. A `marked`
    stream has no markers but the documents' own, and a flag on the first token of each. `repair` is called
    with the number of a shard that a read finds damaged.
    """

    def __init__(self, folder: Path, repair: Callable[[int, DamageError], None] = _refuse) -> None:
        manifest = read_note(folder / MANIFEST) or {}
        if not (manifest.get("complete") and 1 <= manifest.get("format_version", 0) <= FORMAT_VERSION):
            raise UserError(f"{folder} holds no complete shards of format 1 or {FORMAT_VERSION}. Delete it.")
        self.folder, self._repair = folder, repair
        self.pairs: bool = manifest["pairs"]
        self.marked: bool = manifest.get("marked", False)
        self.eos_id: int = manifest["eos_id"]
        self.start_id: int | None = manifest.get("start_id")
        self.opening: str | None = manifest.get("opening")
        self._dtype = np.dtype(manifest["dtype"])
        self._starts = [0, *itertools.accumulate(shard["tokens"] for shard in manifest["shards"])]
        self._files = [shard_files(folder, manifest, *numbered) for numbered in enumerate(manifest["shards"])]

    def __len__(self) -> int:
        return self._starts[-1]

    def ids(self, start: int, end: int) -> np.ndarray:
        """(end - start,) token ids."""
        return self._read(0, self._dtype, start, end)

    def is_prompt(self, start: int, end: int) -> np.ndarray:
        """(end - start,) bool."""
        return self._flag(UNSCORED, start, end) if self.pairs else np.zeros(end - start, dtype=bool)

    def opens(self, start: int, end: int) -> np.ndarray:
        """(end - start,) bool, True on each document's first token. Only for a marked stream."""
        return self._flag(OPENS, start, end)

    def _flag(self, bit: int, start: int, end: int) -> np.ndarray:
        return self._read(1, np.dtype("u1"), start, end) & bit != 0

    def _read(self, which: int, dtype: np.dtype, start: int, end: int) -> np.ndarray:
        found = bytearray()
        while start < end:
            number = bisect.bisect_right(self._starts, start) - 1
            origin, stop = self._starts[number], min(end, self._starts[number + 1])
            file, span = self._files[number][which], [(at - origin) * dtype.itemsize for at in (start, stop)]
            try:
                found += file.read(*span)
            except DamageError as error:
                self._repair(number, error)
                found += file.read(*span)
            start = stop
        return np.frombuffer(found, dtype)


SHARD_BYTES = 16 << 20  # of text
MAX_SHARDS = 4096
BATCH_BYTES_PER_CORE = 1 << 18


class _Encoded(NamedTuple):
    ids: np.ndarray
    flags: np.ndarray  # a byte for each id


@dataclass
class Shards:
    """The part's tokens, or about the first `budget`. In `rendered` text a marker's name is that marker."""

    folder: Path
    part: Part
    tokenizer: Tokenizer
    eos_id: int
    budget: int | None
    start_id: int | None
    chat: ChatTemplate | None
    rendered: bool
    earlier: bool  # for a run of version 2 or earlier, in which a token may span a prompt's end

    def open(self, title: str) -> TokenStream:
        """Makes whatever is missing, together with any other process that needs it."""
        if (folder := find(self.folder, self._usable)) is None:
            self._write(title)
        elif folder != self.folder:
            return TokenStream(folder)
        for marker in self.folder.glob("*.damaged"):
            self.repair(int(marker.stem), DamageError(f"{marker.with_suffix('.tokens')} is damaged."))
        return TokenStream(self.folder, self.repair)

    def repair(self, number: int, error: DamageError) -> None:
        """Tokenizes a shard again, unless another process has just done so."""
        try:
            if (manifest := read_note(self.folder / MANIFEST)) is None:
                raise UserError("its manifest is damaged too. Run the command again.")
            before, shard = manifest["shards"][:number], manifest["shards"][number]
            task = ShardTask(self, number, before[-1]["text_end"] if before else 0, shard["text_end"])
            # If this job ends first, the marker has the next one do the repair before it trains.
            marker = shard_path(self.folder, number, "damaged")
            with writing_cache(self.folder), lock_of(task):
                if not all(file.is_sound() for file in shard_files(self.folder, manifest, number, shard)):
                    marker.touch()
                    log.warning(f"{error} Rebuilding it.")
                    room = self.budget and self.budget + 1 - sum(shard["tokens"] for shard in before)
                    if task.run(room, lambda _: None)["tokens"] != shard["tokens"]:
                        raise UserError("its text now gives other tokens. Run the command again.")
                marker.unlink(missing_ok=True)
        except UserError as cause:
            raise DamageError(f"{error} It cannot be rebuilt: {cause}") from cause

    @cached_property
    def layout(self) -> dict[str, Any]:
        """The manifest, but for its shards."""
        marked = bool(self._examples and self._examples.marked)
        return {
            "format_version": FORMAT_VERSION,
            "dtype": "<u2" if max(self.tokenizer.get_vocab().values()) < 1 << 16 else "<u4",
            "eos_id": self.eos_id,
            "start_id": None if marked else self.start_id,
            "pairs": self.part.store.kind not in ("text", "ids"),
            "marked": marked,
        }

    def encode(self, start: int, end: int) -> Generator[_Encoded, None, None]:
        """The tokens of the text between two offsets."""
        dtype = np.dtype(self.layout["dtype"])
        if self._examples:
            yield from itertools.starmap(_Encoded, self._examples.blocks(self.part, dtype, start, end))
            return
        tokenizer = self._plain_tokenizer()

        def work(batch: list[Piece]) -> _Encoded:
            return _Encoded(
                *encode_pieces(
                    tokenizer, batch, self.eos_id, dtype, self.start_id, self.rendered, self.earlier
                )
            )

        # With two batches in flight, the tokenizer's threads stay busy while Python reads and writes.
        with ThreadPoolExecutor(2) as pool:
            pending: deque[Future[_Encoded]] = deque()
            for batch in _batches(pieces(self.part, tokenizer, start, end)):
                pending.append(pool.submit(work, batch))
                if len(pending) > 2:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    @cached_property
    def _examples(self) -> Examples | None:
        kind = self.part.store.kind
        whole = kind != "text" and (kind != "pair" or self.rendered or self.chat is not None)
        return (
            Examples(kind, self.tokenizer, self.eos_id, self.start_id, self.chat, self.earlier)
            if whole
            else None
        )

    def _plain_tokenizer(self) -> Tokenizer:
        return plain_copy(parsing_markers(self.tokenizer) if self.rendered else self.tokenizer)

    def _usable(self, folder: Path) -> Path | None:
        if not is_complete(folder):
            return None
        sound = folder == self.folder or is_plausible(folder, max(self.tokenizer.get_vocab().values()))
        return folder if sound else None

    def _write(self, title: str) -> None:
        self.part.store.text.require()
        plan, manifest = self.folder / "plan.json", self.folder / MANIFEST
        build_once(plan, lambda: read_note(plan) is not None, lambda: write_note(plan, self._plan()))
        ranges = itertools.pairwise([0, *read_note(plan)])
        tasks = [ShardTask(self, number, start, end) for number, (start, end) in enumerate(ranges)]
        notes = share(tasks, self.budget and self.budget + 1, title, "tokens")
        facts = self.layout | {"complete": True}
        facts["shards"] = [{key: note[key] for key in ("tokens", "documents", "text_end")} for note in notes]
        facts["tally"] = sum((Counter(note.get("tally")) for note in notes), Counter[str]())
        if self.part.is_validation and self.part.store.kind in ("text", "pair"):
            facts["opening"] = self.part.opening()  # for a sample's prompt, when the text is gone
        build_once(manifest, lambda: is_complete(self.folder), lambda: write_note(manifest, facts))
        with writing_cache(self.folder):
            for path in self.folder.glob("[0-9]*"):
                if int(path.name[:6]) >= len(notes):  # made ahead of its turn, and beyond the budget
                    path.unlink(missing_ok=True)

    def _plan(self) -> list[int]:
        """The offset in the text at which each shard ends."""
        size = room = max(SHARD_BYTES, self.part.size // MAX_SHARDS)
        tokenizer, ends = self._plain_tokenizer(), []
        for at, end in self.part.ranges():
            while end - at > room:
                span = next(self.part.spans(at + room))
                if at + room == span.start:
                    at = span.start
                elif self.part.store.whole or span.end - span.start <= size:
                    at = span.end
                else:
                    at = cut_from(self.part, tokenizer, at + room, span.end)
                ends.append(at)
                room = size
            room -= end - at
        return ends if room == size else [*ends, self.part.store.size]


@dataclass
class ShardTask:
    shards: Shards
    number: int
    start: int  # byte offsets in the text
    end: int

    @property
    def note(self) -> Path:
        return shard_path(self.shards.folder, self.number, "json")

    def exists(self, note: Note) -> bool:
        files = shard_files(self.shards.folder, self.shards.layout, self.number, note)
        return all(file.exists() for file in files)

    def run(self, room: int | None, show: Show) -> Note:
        layout, eos_id = self.shards.layout, self.shards.eos_id
        tokens = documents = 0
        tally = self.shards.chat.tally if self.shards.chat else Counter[str]()
        tally.clear()
        with ExitStack() as stack:
            blocks: Iterable[_Encoded] = stack.enter_context(
                closing(self.shards.encode(self.start, self.end))
            )
            if not self.number and layout["start_id"] is None and not layout["marked"]:
                marker = _Encoded(np.array([eos_id], layout["dtype"]), np.array([False]))
                blocks, documents = itertools.chain([marker], blocks), -1
            if room is not None:
                blocks = _limit(blocks, room, None if layout["marked"] else eos_id, layout["pairs"])
            kinds = ("tokens", "prompt") if layout["pairs"] else ("tokens",)
            partials = [writing_checked(shard_path(self.shards.folder, self.number, kind)) for kind in kinds]
            files = [stack.enter_context(stack.enter_context(partial).open("wb")) for partial in partials]
            for block in blocks:
                for file, array in zip(files, block, strict=False):
                    file.write(array.tobytes())
                documents += int(
                    (block.flags & OPENS != 0 if layout["marked"] else block.ids == eos_id).sum()
                )
                show(tokens := tokens + len(block.ids))
        counts = {"size": tokens, "tokens": tokens, "documents": documents, "text_end": self.end}
        return counts | {"tally": dict(tally)}


def _batches(items: Iterable[Piece]) -> Iterator[list[Piece]]:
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


def _limit(blocks: Iterable[_Encoded], room: int, eos_id: int | None, pairs: bool) -> Iterator[_Encoded]:
    """The first `room` tokens, the last made a marker. A pair is not cut, but kept to its end.

    A marked stream has no `eos_id`, and each of its blocks ends with a document.
    """
    for ids, flags in blocks:
        if len(ids) < room:
            yield _Encoded(ids, flags)
            room -= len(ids)
            continue
        if eos_id is None:
            room += int(np.append(flags[room:] & OPENS, OPENS).argmax())
            yield _Encoded(ids[:room], flags[:room])
            return
        if pairs:
            markers = room - 1 + np.flatnonzero(ids[room - 1 :] == eos_id)
            if not len(markers):
                yield _Encoded(ids, flags)
                room = 1
                continue
            room = int(markers[0]) + 1
        ids[room - 1] = eos_id
        yield _Encoded(ids[:room], flags[:room])
        return
