"""Reading a source into segments of text, which processes share and a kill does not lose."""

import hashlib
import struct
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from freetf.data.checksums import writing_checked
from freetf.data.readers.fields import Fields, GuessError
from freetf.data.readers.hub import patiently
from freetf.data.readers.records import Section, Skip
from freetf.data.sharing import Note, Show, helpers, own_cores, share
from freetf.data.text import Segment
from freetf.errors import UserError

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
