"""A source's documents in the cache: one UTF-8 text with an index, kept in segments.

Every later step reads this copy. So none can depend on file names or formats, a stream is fetched
once, and tokenizing can begin at any document.
"""

import bisect
import hashlib
import io
import itertools
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from freetf.data.cache import (
    BLOCK_BYTES,
    CacheFile,
    CheckedFile,
    cached_note,
    digest,
    note_once,
    read_note,
    set_aside_all_damaged,
    using_entry,
    writing_checked,
)
from freetf.data.config import SourceConfig
from freetf.data.permissions import modes_to_withhold, withholding
from freetf.data.readers import Source, open_source
from freetf.data.readers.arrow import pin_revision
from freetf.data.readers.fields import Fields
from freetf.data.readers.files import find_files
from freetf.data.readers.records import Document, Section, Skip
from freetf.data.sharing import Note, Show, own_cores, run_shared
from freetf.errors import UserError
from freetf.hub import has_commits, retry_on_outage

# Byte offsets in the text: a document is [start, end), and its prompt [start, body).
INDEX = np.dtype([("start", "<i8"), ("body", "<i8"), ("end", "<i8"), ("hash", "<u8")])
HASH_BYTES = 32
# What the user calls a document of each kind.
NOUNS = {
    "text": "document",
    "pair": "pair",
    "chat": "conversation",
    "ids": "tokenized document",
    "labelled": "tokenized example",
}
CHANGED = "its source no longer gives the same text."
# Text is read before there is a tokenizer, so a token budget is first applied as a generous byte budget.
BYTES_PER_BUDGET_TOKEN = 8
BYTES_PER_PROCESS = 16 << 20  # of files; with less, a further process would hardly have started
_LIMIT_PER_PROCESS = 1 << 28  # Each reads a file that may turn out to lie beyond the limit.
_MAX_PROCESSES = 16
_ROWS_AT_FIRST, _ROWS_AT_ONCE = 1 << 9, 1 << 14
_FIELDS_SHOWN, _UNKNOWN_SHOWN = 12, 40


def load_store(name: str, config: SourceConfig, root: Path) -> "TextStore":
    """The source's documents, which are read unless the cache has them from the same files."""
    source = open_source(config, root)
    origin = Origin.of(name, config, root)
    with using_entry(note := origin.note(source.signature), origin.withheld):
        return TextStore.from_note(origin, read_note(note) or origin.read(source))


def cached_store(name: str, config: SourceConfig, root: Path) -> "TextStore | None":
    """The source's documents, if the cache has them."""
    origin = Origin.of(name, config, root)
    facts = read_note(origin.note(open_source(config, root).signature))
    return facts and TextStore.from_note(origin, facts)


def can_be_read_again(note: Path) -> bool:
    """Whether the files behind a source's note are there as they were. The hub is not asked."""
    if not (facts := read_note(note)):
        return False
    origin = Origin(facts["title"], SourceConfig(**facts["config"]), note.parents[1])
    try:
        return origin.note(open_source(origin.config, origin.root).signature) == note
    except UserError:
        return False


@dataclass(frozen=True)
class TextStore:
    """A source's documents. All but `text` comes from a note, so training needs no text."""

    origin: "Origin"
    segments: Sequence["Segment"]
    digest: str  # of the documents' texts, in order
    documents: int
    size: int  # bytes
    skips: dict[str, int]  # how many rows or files were skipped for each reason
    fields: "FieldUse | None" = None  # None for version 1 of the cache
    kind: str = "text"  # of all its documents: a key of NOUNS
    revision: str | None = None  # the commit of a dataset on the hub

    @classmethod
    def from_note(cls, origin: "Origin", note: Note) -> Self:
        folder = origin.root / "text"
        segments = [Segment.from_note(folder / facts["key"], facts) for facts in note["segments"]]
        facts = {key: note[key] for key in ("digest", "documents", "size", "skips", "kind", "revision")}
        return cls(origin, segments, fields=FieldUse.from_note(note), **facts)

    @property
    def indivisible(self) -> bool:
        """Whether a document must not be cut."""
        return self.kind != "text"

    @cached_property
    def text(self) -> "Text":
        """The text. Segments that were removed, or set aside as damaged, are first read again."""
        if self._is_whole():
            return Text(self.segments)
        try:
            with withholding(self.origin.withheld, self.origin.root):
                return Text(self._read_again())
        except UserError as error:
            raise UserError(
                f"The text of {self.origin.name} in {self.origin.root.parent} is missing or damaged, "
                f"and cannot be read again: {error}"
            ) from error

    def _is_whole(self) -> bool:
        files = [file for segment in self.segments for file in segment.files()]
        set_aside_all_damaged(files)
        return all(file.exists() for file in files)

    def _read_again(self) -> Sequence["Segment"]:
        source = open_source(self.origin.config, self.origin.root)
        with self.origin.tasks(source, self.revision) as tasks:
            tasks = tasks[: len(self.segments)]
            if [task.folder for task in tasks] != [segment.folder for segment in self.segments]:
                raise UserError(CHANGED)
            for task, segment in zip(tasks, self.segments, strict=True):
                task.expected = segment.digest
            self.origin.run(tasks, source)
        return self.segments


@dataclass(frozen=True)
class Origin:
    """Where a store comes from: the source `name`, which this reads into the cache at `root`."""

    name: str
    config: SourceConfig
    root: Path

    @classmethod
    def of(cls, name: str, config: SourceConfig, root: Path) -> Self:
        return cls(name, _source_keys(config).absolute(), root)

    @property
    def limit(self) -> int | None:
        """The most bytes of text to read."""
        return self.config.max_tokens and self.config.max_tokens * BYTES_PER_BUDGET_TOKEN

    @cached_property
    def withheld(self) -> int:
        """The permission bits that the cache's copies of this source must not have."""
        path = self.config.path
        return modes_to_withhold(find_files(path, self.root)[0], self.root) if path else 0

    def note(self, signature: object) -> Path:
        """The path of the source's note, for files with this signature."""
        return self.root / "sources" / f"{digest(signature, self.limit)}.json"

    def read(self, source: Source) -> Note:
        """Reads the segments that the cache lacks, and returns the source's note."""
        path, revision = self.note(source.signature), None
        if has_commits(self.config.hub_name):
            revision = cached_note(path.with_suffix(".revision"), 0, lambda: pin_revision(self.config))
        with self.tasks(source, revision) as tasks:
            notes = self.run(tasks, source)
        segments = [Segment.from_note(task.folder, note) for task, note in zip(tasks, notes, strict=False)]
        return note_once(path, lambda: self._join(segments, notes) | {"revision": revision})

    @contextmanager
    def tasks(self, source: Source, revision: str | None) -> Iterator[list["SegmentTask"]]:
        """A task for each of the source's sections."""
        # Where a limit ends a segment depends on all that comes before it.
        context = self.limit and digest(source.signature, self.limit)
        with source.sections(revision) as sections:
            yield [
                SegmentTask(
                    self.name, one, self.root / "text" / digest(one.signature, context and [context, n])
                )
                for n, one in enumerate(sections)
            ]

    def run(self, tasks: Sequence["SegmentTask"], source: Source) -> list[Note]:
        """The notes of the segments up to the limit, which as many processes read as is worthwhile."""
        unread = sum(not (task.note.exists() and task.folder.exists()) for task in tasks)
        processes = min(own_cores(), _MAX_PROCESSES, unread)
        if source.size is not None:
            processes = min(processes, source.size // BYTES_PER_PROCESS)
        if self.limit is not None:
            processes = min(processes, self.limit // _LIMIT_PER_PROCESS)
        return run_shared(tasks, self.limit, f"Reading {self.name}", "bytes", processes)

    def _join(self, segments: Sequence["Segment"], notes: Sequence[Note]) -> Note:
        """The source's note, from those of its segments."""
        use, skips, kind = FieldUse(), Counter[str](), ""
        for note in notes:
            use.update(FieldUse.from_note(note))
            skips.update(note["skips"])
            kind = _common_kind(self.name, kind, note["kind"])
        if not (documents := sum(segment.documents for segment in segments)):
            raise UserError(
                f"There is no text in {self.name}{describe_skips(skips)}. Check the path and the field."
            )
        return {
            "title": self.config.title,
            "config": asdict(self.config),
            "digest": Text(segments).digest(),
            "documents": documents,
            "size": sum(segment.size for segment in segments),
            "skips": dict(skips),
            "field_use": asdict(use),
            "kind": kind,
            "segments": [
                {"key": one.folder.name, "documents": one.documents, "size": one.size, "digest": one.digest}
                for one in segments
            ],
        }


@dataclass
class SegmentTask:
    """Reads a section of the source `name` into `folder`."""

    name: str
    section: Section
    folder: Path
    expected: str | None = None  # the segment's digest when it was first read

    @property
    def note(self) -> Path:
        return self.folder.with_suffix(".json")

    def exists(self, note: Note) -> bool:
        return all(file.exists() for file in Segment.from_note(self.folder, note).files())

    def run(self, room: int | None, show: Show) -> Note:
        return retry_on_outage(partial(self._write, room, show))

    def _write(self, room: int | None, show: Show) -> Note:
        everything, skips = hashlib.sha256(), Counter[str]()
        documents = size = shown = 0
        use, table, kind = FieldUse(), None, ""
        with (
            writing_checked(self.folder / "text.bin") as text,
            writing_checked(self.folder / "index.bin") as index,
            writing_checked(self.folder / "hashes.bin") as hashes,
        ):
            for record in self.section.read():
                if isinstance(record, Fields):
                    use.add(table)
                    table = record
                    continue
                if isinstance(record, Skip):
                    skips[record.reason] += 1
                    continue
                assert isinstance(record, Document)  # A section reads no whole rows.
                start = size
                size = body = start + text.write(record.prompt)
                content = hashlib.sha256(record.prompt)
                for chunk in record.chunks:
                    size += text.write(chunk)
                    content.update(chunk)
                    if size - shown > 1 << 20:
                        show(shown := size)
                if size == body:
                    skips["empty text"] += 1
                    size = text.seek(start)
                    continue
                kind = _common_kind(self.name, kind, record.kind)
                full = content.digest()
                row = struct.pack("<qqq", start, body, size) + full[:8]
                index.write(row)
                hashes.write(full)
                everything.update(row + full)
                documents += 1
                if room is not None and size >= room:
                    break
            use.add(table)
            text.truncate(size)
            if self.expected not in (None, digest := everything.hexdigest()[:16]):
                raise UserError(CHANGED)
        facts = {"digest": digest, "documents": documents, "size": size, "skips": dict(skips)}
        return facts | {"field_use": asdict(use), "kind": kind}


@dataclass
class FieldUse:
    """Which fields of a source's tables were read, and which were not, for the summary."""

    used: list[str] = field(default_factory=list)  # in words, one entry for each choice that a file led to
    unread: list[str] = field(default_factory=list)  # fields that hold text too
    unknown: list[str] = field(default_factory=list)  # keys beside a reply or in a turn that were not used

    @classmethod
    def from_note(cls, note: Note) -> Self:
        use = note.get("field_use") or note["fields"]  # the second is what earlier releases wrote
        return cls(use["used"], list(use["unread"]), use.get("unknown", []))

    def add(self, table: Fields | None) -> None:
        """Takes in a table whose rows have been read."""
        if table is not None:
            table.check_guess()
            self.update(FieldUse([table.describe()], sorted(table.unread), table.unused_keys()))

    def update(self, other: "FieldUse") -> None:
        self.used = list(dict.fromkeys([*self.used, *other.used]))[:_FIELDS_SHOWN]
        self.unread = sorted({*self.unread, *other.unread})[:_FIELDS_SHOWN]
        self.unknown = sorted({*self.unknown, *other.unknown})[:_UNKNOWN_SHOWN]


@dataclass(frozen=True)
class Segment:
    """The documents of some consecutive files: their text, their index rows and their SHA-256s."""

    folder: Path
    documents: int
    size: int  # bytes
    digest: str  # of its documents, as if it were a whole source

    @classmethod
    def from_note(cls, folder: Path, note: Note) -> Self:
        return cls(folder, note["documents"], note["size"], note["digest"])

    def file(self, name: str) -> CacheFile:
        sizes = {"index": self.documents * INDEX.itemsize, "hashes": self.documents * HASH_BYTES}
        return CheckedFile(self.folder / f"{name}.bin", sizes.get(name, self.size))

    def files(self) -> list[CacheFile]:
        return [self.file(name) for name in ("text", "index", "hashes")]


class Text:
    """The segments of a source as one text with one index."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self._starts = [0, *itertools.accumulate(segment.size for segment in segments)]

    def read(self, start: int, end: int) -> bytes:
        parts, end = [], min(end, self._starts[-1])
        while start < end:
            number = bisect.bisect_right(self._starts, start) - 1
            origin, stop = self._starts[number], min(end, self._starts[number + 1])
            parts.append(self.segments[number].file("text").read(start - origin, stop - origin))
            start = stop
        return b"".join(parts)

    def open(self) -> IO[bytes]:
        """The text as a buffered file, for many small reads."""
        return io.BufferedReader(_RawText(self), 4 * BLOCK_BYTES)

    def index(self, offset: int = 0) -> Iterator[np.ndarray]:
        """Blocks of INDEX rows, from the document that holds byte `offset`."""
        for number in range(bisect.bisect_right(self._starts, offset) - 1, len(self.segments)):
            count = self.segments[number].documents
            places, size = range(0, count, _ROWS_AT_FIRST), _ROWS_AT_FIRST  # Many callers stop soon.
            first = size * max(0, bisect.bisect_right(places, offset, key=partial(self._end, number)) - 1)
            while first < count:
                rows = self._rows(number, first, min(count, first + size))
                if len(rows := rows[rows["end"] > offset]):
                    yield rows
                first, size = first + size, min(4 * size, _ROWS_AT_ONCE)

    def digest(self) -> str:
        """The digest of each document's index row and SHA-256, in order, whatever the segments are."""
        everything = hashlib.sha256()
        for number, segment in enumerate(self.segments):
            for first in range(0, segment.documents, _ROWS_AT_ONCE):
                stop = min(segment.documents, first + _ROWS_AT_ONCE)
                hashes = segment.file("hashes").read(first * HASH_BYTES, stop * HASH_BYTES)
                columns = self._rows(number, first, stop).view("u1"), np.frombuffer(hashes, "u1")
                everything.update(np.hstack([column.reshape(stop - first, -1) for column in columns]).data)
        return everything.hexdigest()[:16]

    def _end(self, number: int, row: int) -> int:
        return self._rows(number, row, row + 1)["end"].item()

    def _rows(self, number: int, first: int, stop: int) -> np.ndarray:
        stored = self.segments[number].file("index").read(first * INDEX.itemsize, stop * INDEX.itemsize)
        rows = np.frombuffer(stored, INDEX).copy()
        for name in ("start", "body", "end"):
            rows[name] += self._starts[number]
        return rows


class _RawText(io.RawIOBase):
    def __init__(self, text: Text) -> None:
        self._text, self._position = text, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        found = self._text.read(self._position, self._position + len(buffer))
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)


def _common_kind(name: str, so_far: str, kind: str) -> str:
    """The kind of a source whose documents were of one kind `so_far` ("" for none), and now of `kind`."""
    if so_far and kind and so_far != kind:
        raise UserError(
            f"The files of {name} hold both {NOUNS[so_far]}s and {NOUNS[kind]}s. Choose one kind with a "
            "glob, such as 'data/*.jsonl', or give each kind a source of its own with data=mixture."
        )
    return kind or so_far


def _source_keys(config: SourceConfig) -> SourceConfig:
    """Copies only the `SourceConfig` fields."""
    return SourceConfig(**{key.name: getattr(config, key.name) for key in fields(SourceConfig)})


def with_all_splits(config: SourceConfig) -> SourceConfig:
    """The source with a folder's test and validation files too."""
    return replace(_source_keys(config), all_splits=True)


def describe_skips(skips: dict[str, int]) -> str:
    counts = ", ".join(f"{count:,} {reason}" for reason, count in sorted(skips.items()))
    return f"; skipped {sum(skips.values()):,} ({counts})" if skips else ""
