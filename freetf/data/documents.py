"""A source's documents as one UTF-8 text with an index.

Every later step reads this copy. So none can depend on file names or formats, a stream is fetched
once, and tokenizing can begin at any document.
"""

import bisect
import hashlib
import io
import itertools
import logging
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from freetf.data.cache import (
    BLOCK_BYTES,
    CheckedFile,
    DamageError,
    build_once,
    cached_note,
    digest,
    find,
    read_note,
    write_note,
    writing_cache,
    writing_checked,
)
from freetf.data.config import SourceConfig
from freetf.data.readers import READERS_REVISION, Source, earlier_signature, open_source
from freetf.data.readers.fields import Fields, GuessError
from freetf.data.readers.hf_datasets import has_commits, patiently, pin_revision
from freetf.data.readers.records import Section, Skip
from freetf.data.sharing import Note, Show, helpers, lock_of, own_cores, share
from freetf.errors import UserError

log = logging.getLogger(__name__)

# Byte offsets in the text: a document is [start, end), and its prompt [start, body).
INDEX = np.dtype([("start", "<i8"), ("body", "<i8"), ("end", "<i8"), ("hash", "<u8")])
HASH_BYTES = 32
_ROWS_AT_FIRST, _ROWS_AT_ONCE = 1 << 9, 1 << 14


@dataclass(frozen=True)
class Segment:
    """The documents of some consecutive files. Version 1 kept a whole source in one, without checksums."""

    folder: Path
    documents: int
    size: int  # bytes
    digest: str  # of its documents, as if it were a whole source
    checked: bool = True

    def file(self, name: str) -> CheckedFile:
        sizes = {"index": self.documents * INDEX.itemsize, "hashes": self.documents * HASH_BYTES}
        return CheckedFile(self.folder / f"{name}.bin", sizes.get(name, self.size), self.checked)

    def files(self) -> list[CheckedFile]:
        return [self.file(name) for name in ("text", "index", *["hashes"] * self.checked)]

    def exists(self) -> bool:
        return all(file.exists() for file in self.files())

    def is_sound(self) -> bool:
        """Reads all of it."""
        if self.checked:
            return all(file.is_sound() for file in self.files())
        if not self.exists():
            return False
        everything = hashlib.sha256()
        with self.file("text").path.open("rb") as text, self.file("index").path.open("rb") as index:
            while row := index.read(INDEX.itemsize):
                content, end = hashlib.sha256(), np.frombuffer(row, INDEX)["end"].item()
                while chunk := text.read(max(0, min(end - text.tell(), 1 << 20))):
                    content.update(chunk)
                everything.update(row + content.digest())
        return everything.hexdigest()[:16] == self.digest


# Reads the segments of a range from the source again, and returns all. The error says why that is needed.
Restore = Callable[[Sequence[Segment], range, DamageError], Sequence[Segment]]


class Text:
    """Whatever is found missing or damaged is restored on the way. Opening it reads nothing."""

    def __init__(self, segments: Sequence[Segment], restore: Restore) -> None:
        self._restore, self._required = restore, False
        self._use(segments)

    def _use(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self._starts = [0, *itertools.accumulate(segment.size for segment in segments)]

    def require(self) -> None:
        """Before work that needs all of it, so that what is missing is read in parallel."""
        for segment in () if self._required else self.segments:
            # Without checksums, damage would pass unseen into what is built from the text.
            if not (segment.exists() if segment.checked else segment.is_sound()):
                error = DamageError(f"The text in {segment.folder} is missing or damaged.")
                self._use(self._restore(self.segments, range(len(self.segments)), error))
                break
        self._required = True

    def read(self, start: int, end: int) -> bytes:
        parts, end = [], min(end, self._starts[-1])
        while start < end:
            number = bisect.bisect_right(self._starts, start) - 1
            origin, stop = self._starts[number], min(end, self._starts[number + 1])
            parts.append(self._read(number, "text", start - origin, stop - origin))
            start = stop
        return b"".join(parts)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_RawText(self), 4 * BLOCK_BYTES)

    def index(self, offset: int = 0) -> Iterator[np.ndarray]:
        """Blocks of INDEX rows, from the document that holds byte `offset`."""
        if not self.segments[0].checked:
            self.require()
        for number in range(bisect.bisect_right(self._starts, offset) - 1, len(self.segments)):
            count = self.segments[number].documents
            places, size = range(0, count, _ROWS_AT_FIRST), _ROWS_AT_FIRST  # Many callers stop soon.
            first = size * max(0, bisect.bisect_right(places, offset, key=self._end_of(number)) - 1)
            while first < count:
                rows = self._rows(number, first, min(count, first + size))
                if len(rows := rows[rows["end"] > offset]):
                    yield rows
                first, size = first + size, min(4 * size, _ROWS_AT_ONCE)

    def digest(self) -> str:
        """Of each document's index row and SHA-256, in order. It does not depend on the segments."""
        everything = hashlib.sha256()
        for number, segment in enumerate(self.segments):
            for first in range(0, segment.documents, _ROWS_AT_ONCE):
                stop = min(segment.documents, first + _ROWS_AT_ONCE)
                hashes = self._read(number, "hashes", first * HASH_BYTES, stop * HASH_BYTES)
                columns = self._rows(number, first, stop).view("u1"), np.frombuffer(hashes, "u1")
                everything.update(np.hstack([column.reshape(stop - first, -1) for column in columns]).data)
        return everything.hexdigest()[:16]

    def _end_of(self, number: int) -> Callable[[int], int]:
        return lambda row: self._rows(number, row, row + 1)["end"].item()

    def _rows(self, number: int, first: int, stop: int) -> np.ndarray:
        stored = self._read(number, "index", first * INDEX.itemsize, stop * INDEX.itemsize)
        rows = np.frombuffer(stored, INDEX).copy()
        for name in ("start", "body", "end"):
            rows[name] += self._starts[number]
        return rows

    def _read(self, number: int, name: str, start: int, end: int) -> bytes:
        try:
            return self.segments[number].file(name).read(start, end)
        except DamageError as error:
            if not self.segments[number].checked:
                raise DamageError(f"{error} Run the command again, which rebuilds it.") from error
            self._restore(self.segments, range(number, number + 1), error)
        return self.segments[number].file(name).read(start, end)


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


NOUNS = {
    "text": "document",
    "pair": "pair",
    "chat": "conversation",
    "ids": "tokenized document",
    "labelled": "tokenized example",
}
BYTES_PER_PROCESS = 16 << 20  # of files; with less, a further process would hardly have started
_LIMIT_PER_PROCESS = 1 << 28  # Each reads a file that may turn out to lie beyond the limit.
_MAX_PROCESSES = 16
_FIELDS_SHOWN, _UNKNOWN_SHOWN = 12, 40


@dataclass
class FieldUse:
    """What a source's tables were read by, and what that left."""

    used: list[str] = field(default_factory=list)  # in words, one entry for each choice that a file led to
    read: int = 0  # characters
    unread: dict[str, int] = field(default_factory=dict)  # likewise, of the fields with the most text
    implied: str | None = None  # a filled field that joined the prompt without being named
    objection: str | None = None  # to a guess that only a run which began on it may keep
    unknown: list[str] = field(default_factory=list)  # keys beside a reply or in a turn that were not used

    @classmethod
    def from_note(cls, note: Note) -> "FieldUse":
        """Notes of version 2 also said whether there were tools."""
        return cls(**{key: value for key, value in note.items() if key != "tools"})

    def add(self, fields: Fields | None, lenient: bool) -> None:
        """Takes in a table that has been read, unless its field was a bad guess."""
        if fields is None:
            return
        if (objection := fields.objection()) and not (lenient and fields.is_plausible()):
            raise GuessError(objection)
        implied = fields.implied if fields.implied_rows else None
        self.join(
            FieldUse(
                [fields.describe()], fields.read, fields.unread, implied, objection, fields.unused_keys()
            )
        )

    def join(self, other: "FieldUse") -> None:
        self.used = list(dict.fromkeys([*self.used, *other.used]))[:_FIELDS_SHOWN]
        self.read += other.read
        self.unread = dict((Counter(self.unread) + Counter(other.unread)).most_common(_FIELDS_SHOWN))
        self.implied = other.implied or self.implied
        self.objection = other.objection or self.objection
        self.unknown = sorted({*self.unknown, *other.unknown})[:_UNKNOWN_SHOWN]


def one_kind(name: str, so_far: str, kind: str) -> str:
    """The kind of a source whose documents were of one kind `so_far` ("" for none), and now of `kind`."""
    if so_far and kind and so_far != kind:
        raise UserError(
            f"The files of {name} hold both {NOUNS[so_far]}s and {NOUNS[kind]}s. Choose one kind with a "
            "glob, such as 'data/*.jsonl', or give each kind a source of its own with data=mixture."
        )
    return kind or so_far


class ChangedError(UserError):
    """A source that was read again gave other documents."""

    def __init__(self, message: str = "its source no longer gives the same text.") -> None:
        super().__init__(message)


@dataclass
class SegmentTask:
    """Reads a section of the source `name` into `folder`."""

    name: str
    section: Section
    folder: Path
    lenient: bool
    expected: str | None = None  # the digest that it had when it was first read

    @property
    def note(self) -> Path:
        return self.folder.with_suffix(".json")

    def segment(self, note: Note) -> Segment:
        return Segment(self.folder, note["documents"], note["size"], note["digest"])

    def exists(self, note: Note) -> bool:
        return self.segment(note).exists()

    def run(self, room: int | None, show: Show) -> Note:
        return patiently(partial(self._write, room, show))

    def _write(self, room: int | None, show: Show) -> Note:
        everything, skips = hashlib.sha256(), Counter[str]()
        documents = size = shown = 0
        use, table, kind = FieldUse(), None, ""
        with ExitStack() as stack:
            text, index, hashes = (
                stack.enter_context(stack.enter_context(writing_checked(self.folder / name)).open("wb"))
                for name in ("text.bin", "index.bin", "hashes.bin")
            )
            for record in self.section.read():
                if isinstance(record, Fields):
                    use.add(table, self.lenient)
                    table = record
                    continue
                if isinstance(record, Skip):
                    skips[record.reason] += 1
                    continue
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
                kind = one_kind(self.name, kind, record.kind)
                full = content.digest()
                row = struct.pack("<qqq", start, body, size) + full[:8]
                index.write(row)
                hashes.write(full)
                everything.update(row + full)
                documents += 1
                if room is not None and size >= room:
                    break
            use.add(table, self.lenient)
            text.truncate(size)
            if self.expected not in (None, digest := everything.hexdigest()[:16]):
                raise ChangedError
        facts = {"digest": digest, "documents": documents, "size": size, "skips": dict(skips)}
        return facts | {"fields": asdict(use), "kind": kind}


def read_segments(name: str, tasks: Sequence[SegmentTask], limit: int | None, size: int | None) -> list[Note]:
    """The notes of the segments up to `limit` bytes of text. `size` is that of the files, if it is known."""
    worthwhile = [own_cores(), _MAX_PROCESSES, sum(not task.note.exists() for task in tasks)]
    worthwhile += [] if size is None else [size // BYTES_PER_PROCESS]
    worthwhile += [] if limit is None else [limit // _LIMIT_PER_PROCESS]
    with helpers(min(worthwhile) - 1, tasks, limit):
        return share(tasks, limit, f"Reading {name}", "bytes")


# Text is read before there is a tokenizer, so a token budget is first applied as a generous byte budget.
BYTES_PER_BUDGET_TOKEN = 8


@dataclass(frozen=True)
class TextStore:
    """Its facts come from a note, so they need none of its `text`."""

    text: Text
    digest: str  # of the documents' texts, in order
    documents: int
    size: int  # bytes
    skips: dict[str, int]
    fields: FieldUse | None  # None in a note of an earlier version
    kind: str = "text"  # of all its documents, as in Fields
    revision: str | None = None  # the commit of a dataset on the hub

    @property
    def whole(self) -> bool:
        """Whether a document must not be cut."""
        return self.kind != "text"


def load_store(name: str, config: SourceConfig, root: Path, lenient: bool = False) -> TextStore:
    """The source's store, read anew if its files have changed. `lenient` lets a plausible guess pass."""
    source, origin = open_source(config, root), _Origin.of(name, config, root)
    store = find(origin.note(source.signature), origin.load) or origin.read(source, lenient)
    if store.fields and store.fields.objection and not lenient:
        raise GuessError(store.fields.objection)
    return store


def cached_store(
    name: str, config: SourceConfig, root: Path, revision: int = READERS_REVISION
) -> TextStore | None:
    """What that revision of the readers made of the same files, if the cache has it."""
    origin = replace(_Origin.of(name, config, root), readers=revision)
    return find(origin.note(open_source(config, root, revision).signature), origin.load)


def earlier_store(name: str, config: SourceConfig, root: Path) -> TextStore | None:
    """What an earlier version's readers made of the same files, if the cache still has it."""
    if config.source == "stdlib":
        return None
    origin = _Origin.of(name, config, root)
    store = find(origin.note(earlier_signature(config, root)), origin.load)
    return store and replace(store, kind="pair" if config.pairs else "text")


def can_be_read_again(note: Path) -> bool:
    """Whether the files behind a source's note are there as they were. The hub is not asked."""
    if not (facts := read_note(note)):
        return False
    origin = _Origin(facts["title"], SourceConfig(**facts["config"]), note.parents[1])
    try:
        return origin.note(open_source(origin.config, origin.root).signature) == note
    except UserError:
        return False


@dataclass(frozen=True)
class _Origin:
    """Where a store's text comes from."""

    name: str
    config: SourceConfig
    root: Path
    revision: str | None = None
    digest: str | None = None  # of the store, once it has been read
    readers: int = READERS_REVISION  # the revision that named its segments

    @classmethod
    def of(cls, name: str, config: SourceConfig, root: Path) -> "_Origin":
        return cls(name, source_keys(config).absolute(), root)

    @property
    def limit(self) -> int | None:
        return self.config.max_tokens and self.config.max_tokens * BYTES_PER_BUDGET_TOKEN

    def note(self, signature: object) -> Path:
        return self.root / "sources" / f"{digest(signature, self.limit)}.json"

    def load(self, note: Path) -> TextStore | None:
        if not (facts := read_note(note)):
            return None
        whole = {"key": facts["digest"], "checked": False} | {k: facts[k] for k in _SEGMENT_FACTS}
        folder = note.parents[1] / "text"
        segments = [Segment(folder / found.pop("key"), **found) for found in facts.get("segments", [whole])]
        origin = replace(self, revision=facts.get("revision"), digest=facts["digest"])
        facts["fields"] = FieldUse.from_note(facts["fields"]) if facts.get("fields") else None
        known = {key.name: facts[key.name] for key in fields(TextStore) if key.name in facts}
        return TextStore(Text(segments, origin.restore), **known)

    def read(self, source: Source, lenient: bool) -> TextStore:
        note, origin = self.note(source.signature), self
        if has_commits(self.config.hub_name):
            revision = cached_note(note.with_suffix(".revision"), lambda: pin_revision(self.config))
            origin = replace(self, revision=revision)
        with origin.tasks(source, lenient) as tasks:
            notes = read_segments(self.name, tasks, self.limit, source.size)
        segments = [task.segment(facts) for task, facts in zip(tasks, notes, strict=False)]
        build_once(
            note, lambda: read_note(note) is not None, lambda: write_note(note, origin.join(segments, notes))
        )
        if (store := self.load(note)) is None:
            raise UserError(f"The data cache at {self.root} was changed while in use. Run the command again.")
        return store

    @contextmanager
    def tasks(self, source: Source, lenient: bool) -> Iterator[list[SegmentTask]]:
        # Where a limit ends a segment depends on all that comes before it.
        context = self.limit and digest(source.signature, self.limit)
        with source.sections(self.revision) as sections:
            keys = [digest(one.signature, context and [context, n]) for n, one in enumerate(sections)]
            folders = [self.root / "text" / key for key in keys]
            yield [SegmentTask(self.name, *pair, lenient) for pair in zip(sections, folders, strict=True)]

    def join(self, segments: Sequence[Segment], notes: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """The source's note, from those of its segments."""
        use, skips, kind = FieldUse(), Counter[str](), ""
        for facts in notes:
            use.join(FieldUse.from_note(facts["fields"]))
            skips.update(facts["skips"])
            kind = one_kind(self.name, kind, facts["kind"])
        if not (documents := sum(segment.documents for segment in segments)):
            raise UserError(
                f"There is no text in {self.name}{describe_skips(skips)}. Check the path and the field."
            )
        return {
            "title": title_of(self.config),
            "config": asdict(self.config),
            "revision": self.revision,
            "digest": Text(segments, self.restore).digest(),
            "documents": documents,
            "size": sum(segment.size for segment in segments),
            "skips": dict(skips),
            "fields": asdict(use),
            "kind": kind,
            "segments": [
                {"key": s.folder.name} | {k: getattr(s, k) for k in _SEGMENT_FACTS} for s in segments
            ],
        }

    def restore(self, segments: Sequence[Segment], numbers: range, error: DamageError) -> Sequence[Segment]:
        try:
            source = open_source(self.config, self.root, self.readers)
            if not segments[0].checked:
                log.warning(f"{error} Reading {self.name} again.")
                if (store := self.read(source, lenient=True)).digest != self.digest:
                    raise ChangedError
                return store.text.segments
            with self.tasks(source, lenient=True) as every:
                if any(n >= len(every) or every[n].folder != segments[n].folder for n in numbers):
                    raise ChangedError
                tasks = [replace(every[n], expected=segments[n].digest) for n in numbers]
                if len(numbers) == 1:  # Otherwise they are missing, which needs no search.
                    _discard_if_damaged(tasks[0], segments[numbers[0]], error)
                room = self.limit and self.limit - sum(segment.size for segment in segments[: numbers[0]])
                read_segments(self.name, tasks, room, source.size)
            return segments
        except UserError as cause:
            raise DamageError(f"{error} It cannot be read again: {cause}") from cause


_SEGMENT_FACTS = ("documents", "size", "digest")


def _discard_if_damaged(task: SegmentTask, segment: Segment, error: DamageError) -> None:
    with writing_cache(task.note.parent), lock_of(task):
        if segment.exists() and not segment.is_sound():  # Another process may just have read it again.
            log.warning(f"{error} Reading that part of {task.name} again.")
            task.note.unlink(missing_ok=True)


def source_keys(config: SourceConfig) -> SourceConfig:
    """Without those of a mixture or a corpus."""
    return SourceConfig(**{key.name: getattr(config, key.name) for key in fields(SourceConfig)})


def with_all_splits(config: SourceConfig) -> SourceConfig:
    """The source with a folder's test and validation files too."""
    return replace(source_keys(config), all_splits=True)


def title_of(config: SourceConfig) -> str:
    """What a list calls the source."""
    return " ".join(filter(None, [config.path or config.hub_name or config.source, config.hub_split]))


def describe_skips(skips: dict[str, int]) -> str:
    counts = ", ".join(f"{count:,} {reason}" for reason, count in sorted(skips.items()))
    return f"; skipped {sum(skips.values()):,} ({counts})" if skips else ""
