"""The token stream on disk: raw little-endian ids in shards with a manifest, and how they are written."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from freetf.data.cache import (
    FORMAT_VERSION,
    CacheFile,
    CheckedFile,
    build_once,
    digest,
    note_once,
    read_note,
    set_aside_all_damaged,
    using_entry,
    write_note,
    writing_cache,
    writing_checked,
)
from freetf.data.encoding import OPENS, UNSCORED, Block, Encoder
from freetf.data.sharing import Note, Show, run_shared
from freetf.data.split import Part
from freetf.errors import UserError
from freetf.legacy.cache import V1File, read_v1_note, v1_path, v1_shards_are_usable

MANIFEST = "manifest.json"
SHARD_BYTES = 16 << 20  # of text
MAX_SHARDS = 4096
_SAMPLE_TOKENS = 1 << 16


def load_stream(
    part: Part, encoder: Encoder, tokenizer_key: str, budget: int | None, title: str
) -> "TokenStream":
    """The part's tokens, or about the first `budget`. Shards that the cache lacks are written first."""
    key = digest(part.digest, tokenizer_key, encoder.kind == "pair", budget, *encoder.settings())
    folder = part.store.origin.root / "shards" / key
    with using_entry(folder, part.store.origin.withheld):
        if not _is_complete(folder):
            if v1_shards_are_usable(v1_path(folder), max(encoder.tokenizer.get_vocab().values())):
                return TokenStream(v1_path(folder), derived=folder)
            _write_shards(folder, part, encoder, budget, title)
    return TokenStream(folder)


class TokenStream:
    """An EOS, then each document followed by an EOS. It pickles without its tokens.

    With a `start_id`, that comes before each document, and takes the place of the first EOS. A `marked`
    stream has no markers but the documents' own, and a flag on the first token of each.
    """

    def __init__(self, folder: Path, derived: Path | None = None) -> None:
        manifest = read_note(folder / MANIFEST) or read_v1_note(folder / MANIFEST) or {}
        if not (manifest.get("complete") and 1 <= manifest.get("format_version", 0) <= FORMAT_VERSION):
            raise UserError(f"{folder} holds no complete shards of format 1 or {FORMAT_VERSION}. Delete it.")
        self.folder = folder
        self.derived = derived or folder  # the folder for tables that are computed from the tokens
        self.has_loss_mask: bool = manifest["pairs"]  # true of pairs, conversations and labelled ids
        self.marked: bool = manifest.get("marked", False)
        self.eos_id: int = manifest["eos_id"]
        self.start_id: int | None = manifest.get("start_id")
        self.opening: str | None = manifest.get("opening")  # as `Part.opening`, for held-out text
        self.tally = Counter[str](manifest.get("tally"))  # as `ChatTemplate.tally`
        self._dtype = np.dtype(manifest["dtype"])
        self._starts = [0, *itertools.accumulate(shard["tokens"] for shard in manifest["shards"])]
        self._files = [
            _shard_files(folder, manifest, *numbered) for numbered in enumerate(manifest["shards"])
        ]

    def __len__(self) -> int:
        return self._starts[-1]

    def ids(self, start: int, end: int) -> np.ndarray:
        """(end - start,) token ids."""
        return self._read(0, self._dtype, start, end)

    def unscored(self, start: int, end: int) -> np.ndarray:
        """(end - start,) bool, True on tokens that are not scored."""
        return self._flag(UNSCORED, start, end) if self.has_loss_mask else np.zeros(end - start, dtype=bool)

    def opens(self, start: int, end: int) -> np.ndarray:
        """(end - start,) bool, True on each document's first token. Only for a marked stream."""
        return self._flag(OPENS, start, end)

    def first_document(self) -> tuple[list[int], list[int]]:
        """The first document's ids, and the positions at which scoring goes on and off in turn."""
        stop = min(len(self), _SAMPLE_TOKENS)
        ids, scored = self.ids(0, stop), ~self.unscored(0, stop)
        scored[0] = False
        ends = np.flatnonzero((self.opens(0, stop) if self.marked else ids == self.eos_id)[1:])
        end = int(ends[0]) + (1 if self.marked else 2) if len(ends) else stop
        return ids[:end].tolist(), np.flatnonzero(np.diff(scored[:end], prepend=False)).tolist()

    def _flag(self, bit: int, start: int, end: int) -> np.ndarray:
        return self._read(1, np.dtype("u1"), start, end) & bit != 0

    def _read(self, which: int, dtype: np.dtype, start: int, end: int) -> np.ndarray:
        found = bytearray()
        while start < end:
            number = bisect.bisect_right(self._starts, start) - 1
            origin, stop = self._starts[number], min(end, self._starts[number + 1])
            found += self._files[number][which].read(
                (start - origin) * dtype.itemsize, (stop - origin) * dtype.itemsize
            )
            start = stop
        return np.frombuffer(found, dtype)


def _shard_files(folder: Path, manifest: Mapping[str, Any], number: int, shard: Note) -> list[CacheFile]:
    """A shard's file of ids, and its file of flags if it has any."""
    file_type = CheckedFile if manifest["format_version"] == FORMAT_VERSION else V1File
    widths = {"tokens": np.dtype(manifest["dtype"]).itemsize} | ({"prompt": 1} if manifest["pairs"] else {})
    return [
        file_type(folder / f"{number:06d}.{kind}", shard["tokens"] * width) for kind, width in widths.items()
    ]


def _listed_files(folder: Path) -> list[CacheFile]:
    """The files that the manifest lists; none without a manifest."""
    manifest = read_note(folder / MANIFEST) or {"shards": []}
    return [
        file for shard in enumerate(manifest["shards"]) for file in _shard_files(folder, manifest, *shard)
    ]


def _is_complete(folder: Path) -> bool:
    return bool(files := _listed_files(folder)) and all(file.exists() for file in files)


def _write_shards(folder: Path, part: Part, encoder: Encoder, budget: int | None, title: str) -> None:
    """Writes the missing shards, together with any other process that needs them, and then the manifest."""
    set_aside_all_damaged(_listed_files(folder))
    _ = part.store.text  # Text that was removed is read again before any lock is taken.
    layout = {
        "format_version": FORMAT_VERSION,
        "dtype": encoder.dtype.str,
        "eos_id": encoder.eos_id,
        "start_id": None if encoder.marked else encoder.start_id,
        "pairs": encoder.kind not in ("text", "ids"),
        "marked": encoder.marked,
    }
    ranges = itertools.pairwise([0, *note_once(folder / "plan.json", lambda: _shard_ends(part, encoder))])
    tasks = [ShardTask(folder, layout, part, encoder, number, *span) for number, span in enumerate(ranges)]
    notes = run_shared(tasks, budget and budget + 1, title, "tokens")
    manifest = layout | {
        "complete": True,
        "shards": [{key: note[key] for key in ("tokens", "documents", "text_end")} for note in notes],
        "tally": sum((Counter(note.get("tally")) for note in notes), Counter[str]()),
    }
    if part.is_validation and encoder.kind in ("text", "pair"):
        manifest["opening"] = part.opening()  # for a sample's prompt, when the text is gone
    build_once(
        folder / MANIFEST, lambda: _is_complete(folder), lambda: write_note(folder / MANIFEST, manifest)
    )
    with writing_cache(folder):
        for path in folder.glob("[0-9]*"):
            if int(path.name[:6]) >= len(notes):  # made ahead of its turn, and beyond the budget
                path.unlink(missing_ok=True)


def _shard_ends(part: Part, encoder: Encoder) -> list[int]:
    """The offset in the text at which each shard ends."""
    size = room = max(SHARD_BYTES, part.size // MAX_SHARDS)
    ends = []
    for at, end in part.ranges():
        while end - at > room:
            span = next(part.spans(at + room))
            if at + room == span.start:
                at = span.start
            elif part.store.indivisible or span.end - span.start <= size:
                at = span.end
            else:
                at = encoder.next_cut(part, at + room, span.end)
            ends.append(at)
            room = size
        room -= end - at
    return ends if room == size else [*ends, part.store.size]


@dataclass
class ShardTask:
    """Tokenizes the text between two byte offsets into shard `number`."""

    folder: Path
    layout: Mapping[str, Any]  # the manifest, but for its shards
    part: Part
    encoder: Encoder
    number: int
    start: int
    end: int

    @property
    def note(self) -> Path:
        return self.folder / f"{self.number:06d}.json"

    def exists(self, note: Note) -> bool:
        return all(file.exists() for file in _shard_files(self.folder, self.layout, self.number, note))

    def run(self, room: int | None, show: Show) -> Note:
        encoder, eos_id = self.encoder, self.encoder.eos_id
        tokens = documents = 0
        tally = encoder.chat.tally if encoder.chat else Counter[str]()
        tally.clear()
        with ExitStack() as stack:
            blocks: Iterable[Block] = stack.enter_context(
                closing(encoder.blocks(self.part, self.start, self.end))
            )
            if not self.number and encoder.start_id is None and not encoder.marked:
                first_eos = Block(np.array([eos_id], encoder.dtype), np.array([False]))
                blocks, documents = itertools.chain([first_eos], blocks), -1
            if room is not None:
                blocks = _limit(blocks, room, None if encoder.marked else eos_id, self.layout["pairs"])
            suffixes = (".tokens", ".prompt") if self.layout["pairs"] else (".tokens",)
            files = [stack.enter_context(writing_checked(self.note.with_suffix(one))) for one in suffixes]
            for block in blocks:
                for file, array in zip(files, block, strict=False):
                    file.write(array.tobytes())
                documents += int((block.flags & OPENS != 0 if encoder.marked else block.ids == eos_id).sum())
                show(tokens := tokens + len(block.ids))
        counts = {"size": tokens, "tokens": tokens, "documents": documents, "text_end": self.end}
        return counts | {"tally": dict(tally)}


def _limit(blocks: Iterable[Block], room: int, eos_id: int | None, pairs: bool) -> Iterator[Block]:
    """The first `room` tokens, the last made an EOS. A pair is not cut, but kept to its end.

    A marked stream has no `eos_id`, and each of its blocks ends with a document.
    """
    for ids, flags in blocks:
        if len(ids) < room:
            yield Block(ids, flags)
            room -= len(ids)
            continue
        if eos_id is None:
            room += int(np.append(flags[room:] & OPENS, OPENS).argmax())
            yield Block(ids[:room], flags[:room])
            return
        if pairs:
            markers = room - 1 + np.flatnonzero(ids[room - 1 :] == eos_id)
            if not len(markers):
                yield Block(ids, flags)
                room = 1
                continue
            room = int(markers[0]) + 1
        ids[room - 1] = eos_id
        yield Block(ids[:room], flags[:room])
        return
