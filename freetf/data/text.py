"""A source's text on the disk: segments that read as one file, and the index of its documents."""

import bisect
import hashlib
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from freetf.data.checksums import BLOCK_BYTES, CheckedFile, DamageError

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
