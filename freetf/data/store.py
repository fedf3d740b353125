"""A source's documents as one UTF-8 file with an index.

Every later step reads this copy. So none can depend on file names or formats, a stream is fetched
once, and tokenizing can resume at any byte.
"""

import hashlib
import os
import shutil
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from freetf.data.cache_folder import build_once, digest, has_size, read_note, write_note
from freetf.data.config import SourceConfig
from freetf.data.readers import earlier_signature, open_source
from freetf.data.readers.fields import Fields, GuessError
from freetf.data.readers.records import Record, Skip
from freetf.errors import UserError
from freetf.progress import progress

# Byte offsets in text.bin: a document is [start, end), and its prompt [start, body).
INDEX = np.dtype([("start", "<i8"), ("body", "<i8"), ("end", "<i8"), ("hash", "<u8")])
_INDEX_ROWS_AT_ONCE = 1 << 14
# Text is read before there is a tokenizer, so a token budget is first applied as a generous byte budget.
BYTES_PER_BUDGET_TOKEN = 8
_FIELDS_SHOWN = 12
NOUNS = {
    "text": "document",
    "pair": "pair",
    "chat": "conversation",
    "ids": "tokenized document",
    "labelled": "tokenized example",
}


@dataclass
class FieldUse:
    """What a source's tables were read by, and what that left."""

    used: list[str] = field(default_factory=list)  # in words, one entry for each choice that a file led to
    read: int = 0  # characters
    unread: dict[str, int] = field(default_factory=dict)  # likewise, of the fields with the most text
    implied: str | None = None  # a filled field that joined the prompt without being named
    objection: str | None = None  # to a guess that only a run which began on it may keep
    tools: bool = False  # whether a conversation comes with tools

    def add(self, fields: Fields | None, lenient: bool) -> None:
        """Takes in a table that has been read, unless its field was a bad guess."""
        if fields is None:
            return
        if objection := fields.objection():
            if not (lenient and fields.is_plausible()):
                raise GuessError(objection)
            self.objection = objection
        self.used = list(dict.fromkeys([*self.used, fields.describe()]))[:_FIELDS_SHOWN]
        self.tools |= fields.beside.get("tools") in fields.filled
        self.read += fields.read
        self.unread = dict((Counter(self.unread) + fields.unread).most_common(_FIELDS_SHOWN))
        self.implied = fields.implied if fields.implied_rows else self.implied


@dataclass(frozen=True)
class TextStore:
    folder: Path
    digest: str  # of the documents' texts, in order
    documents: int
    size: int  # bytes
    skips: dict[str, int]
    fields: FieldUse | None  # None in a note of an earlier version
    kind: str = "text"  # of all its documents, as in Fields

    @property
    def whole(self) -> bool:
        """Whether a document must not be cut."""
        return self.kind != "text"

    @property
    def text_path(self) -> Path:
        return self.folder / "text.bin"

    def intact(self) -> bool:
        index_size = self.documents * INDEX.itemsize
        return has_size(self.text_path, self.size) and has_size(self.folder / "index.bin", index_size)

    def index(self, offset: int = 0) -> Iterator[np.ndarray]:
        """Blocks of INDEX rows, from the document that holds byte `offset`."""
        path = self.folder / "index.bin"
        first, last = 0, self.documents
        with path.open("rb") as file:
            while first < last:
                middle = (first + last) // 2
                file.seek(middle * INDEX.itemsize)
                end = np.frombuffer(file.read(INDEX.itemsize), INDEX)["end"][0]
                first, last = (middle + 1, last) if end <= offset else (first, middle)
            file.seek(first * INDEX.itemsize)
            # Read rather than mapped, to keep resident memory flat.
            while block := file.read(_INDEX_ROWS_AT_ONCE * INDEX.itemsize):
                yield np.frombuffer(block, INDEX)

    def read(self, start: int, end: int) -> bytes:
        with self.text_path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)


def load_store(name: str, config: SourceConfig, root: Path, lenient: bool = False) -> TextStore:
    """The source's store, read anew if its files have changed. `lenient` lets a plausible guess pass."""
    source = open_source(config, root)
    note = _note(source.signature, config, root)

    def build() -> None:
        partial = root / "text" / f"{note.stem}.partial"
        partial.mkdir(parents=True, exist_ok=True)
        try:
            store = _write(name, source.read(), partial, _limit(config), lenient)
            _publish(store, root / "text" / store.digest)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        # Earlier versions share the standard library's note, and take no key that they do not know.
        dropped = ("folder", "fields", "kind") if config.source == "stdlib" else ("folder",)
        write_note(note, {key: value for key, value in asdict(store).items() if key not in dropped})

    build_once(note, lambda: _find(note, root) is not None, build)
    store = _find(note, root)
    if store is None:
        raise UserError(f"The data cache at {root} was changed while in use. Run the command again.")
    if store.fields and store.fields.objection and not lenient:
        raise GuessError(store.fields.objection)
    return store


def is_cached(config: SourceConfig, root: Path) -> bool:
    return _find(_note(open_source(config, root).signature, config, root), root) is not None


def earlier_store(config: SourceConfig, root: Path) -> TextStore | None:
    """What an earlier version's readers made of the same files, if the cache still has it."""
    if config.source == "stdlib":
        return None
    store = _find(_note(earlier_signature(config, root), config, root), root)
    return store and replace(store, kind="pair" if config.pairs else "text")


def _limit(config: SourceConfig) -> int | None:
    return None if config.max_tokens is None else config.max_tokens * BYTES_PER_BUDGET_TOKEN


def _note(signature: object, config: SourceConfig, root: Path) -> Path:
    return root / "sources" / f"{digest(signature, _limit(config))}.json"


def _find(note: Path, root: Path) -> TextStore | None:
    if not (facts := read_note(note)):
        return None
    facts["fields"] = FieldUse(**facts["fields"]) if "fields" in facts else None
    store = TextStore(root / "text" / facts["digest"], **facts)
    return store if store.intact() else None


def _publish(store: TextStore, folder: Path) -> None:
    # File by file: another source with the same documents may be publishing the same bytes.
    folder.mkdir(exist_ok=True)
    for file in store.folder.iterdir():
        file.replace(folder / file.name)


def _write(name: str, records: Iterable[Record], folder: Path, limit: int | None, lenient: bool) -> TextStore:
    everything, skips = hashlib.sha256(), Counter[str]()
    documents = size = shown = 0
    use, table, kind = FieldUse(), None, ""
    with (
        (folder / "text.bin").open("wb") as text,
        (folder / "index.bin").open("wb") as index,
        progress(f"Reading {name}", announce=True) as show,
    ):
        for record in records:
            if isinstance(record, Fields):
                use.add(table, lenient)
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
                    show(shown := size, f"{size / 1e6:,.0f} MB")
            if size == body:
                skips["empty text"] += 1
                size = text.seek(start)
                continue
            kind = one_kind(name, kind, record.kind)
            full = content.digest()
            row = struct.pack("<qqq", start, body, size) + full[:8]
            index.write(row)
            everything.update(row + full)
            documents += 1
            if limit is not None and size >= limit:
                break
        use.add(table, lenient)
        text.truncate(size)
        for file in (text, index):
            file.flush()
            os.fsync(file.fileno())
    if not documents:
        raise UserError(f"There is no text in {name}{describe_skips(skips)}. Check the path and the field.")
    return TextStore(folder, everything.hexdigest()[:16], documents, size, dict(skips), use, kind)


def one_kind(name: str, so_far: str, kind: str) -> str:
    """The kind of a source whose documents were of one kind `so_far` ("" for none), and now of `kind`."""
    if so_far and kind and so_far != kind:
        raise UserError(
            f"The files of {name} hold both {NOUNS[so_far]}s and {NOUNS[kind]}s. Choose one kind with a "
            "glob, such as 'data/*.jsonl', or give each kind a source of its own with data=mixture."
        )
    return kind or so_far


def describe_skips(skips: dict[str, int]) -> str:
    counts = ", ".join(f"{count:,} {reason}" for reason, count in sorted(skips.items()))
    return f"; skipped {sum(skips.values()):,} ({counts})" if skips else ""
