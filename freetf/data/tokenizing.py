"""Writing one side of a split as shards. Each covers a fixed range of text, so any process can make any."""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from freetf.data.cache_folder import FORMAT_VERSION, build_once, find, read_note, write_note, writing_cache
from freetf.data.chat import ChatTemplate
from freetf.data.checksums import DamageError, writing_checked
from freetf.data.examples import OPENS, Examples
from freetf.data.pieces import Piece, cut_from, encode_pieces, pieces
from freetf.data.shards import MANIFEST, TokenStream, is_complete, is_plausible, shard_files, shard_path
from freetf.data.sharing import Note, Show, lock_of, own_cores, share
from freetf.data.split import Part
from freetf.data.tokenizer import parsing_markers, plain_copy
from freetf.errors import UserError

log = logging.getLogger(__name__)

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
