"""Large files that are checked as they are read: NAME.crc holds a CRC-32 for each block of NAME."""

import functools
import os
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from freetf.errors import UserError
from freetf.storage import replacing

# Small enough that every read can check the blocks it touches, in a few microseconds each.
BLOCK_BYTES = 1 << 14
_SCAN_BYTES = BLOCK_BYTES << 6


class DamageError(UserError):
    """A file of the cache does not hold what was written to it."""

    def __init__(self, message: str) -> None:
        # A DataLoader raises its worker's error anew, with the whole traceback for a message.
        super().__init__(message.rpartition(f"{type(self).__name__}: ")[2].strip())


def checksums_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc")


@contextmanager
def writing_checked(path: Path) -> Iterator[Path]:
    """As `replacing`, with the checksums beside the file. The caller holds the lock."""
    with replacing(path, locked=True) as partial:
        yield partial
        with (
            partial.open("rb") as file,
            replacing(checksums_path(path), locked=True, durable=False) as beside,
        ):
            sums = map(zlib.crc32, iter(lambda: file.read(BLOCK_BYTES), b""))
            beside.write_bytes(np.fromiter(sums, "<u4").tobytes())


class CheckedFile:
    """A file that should hold `size` bytes. Version 1 of the cache has no checksums, so is not `checked`."""

    def __init__(self, path: Path, size: int, checked: bool = True) -> None:
        self.path, self.size, self.checked = path, size, checked

    def exists(self) -> bool:
        """Whether it is there at its full size, which takes no reading."""
        sums = not self.checked or has_size(checksums_path(self.path), 4 * -(-self.size // BLOCK_BYTES))
        return sums and has_size(self.path, self.size)

    def read(self, start: int, end: int) -> bytes:
        try:
            return self._read(start, end)
        except DamageError:
            _open.cache_clear()  # The file may have been rebuilt since it was opened.
            return self._read(start, end)

    def is_sound(self) -> bool:
        """Reads all of it."""
        _open.cache_clear()
        try:
            for start in range(0, self.size, _SCAN_BYTES):
                self._read(start, min(self.size, start + _SCAN_BYTES))
        except DamageError:
            return False
        return self.exists()

    def _read(self, start: int, end: int) -> bytes:
        first, last = start // BLOCK_BYTES, -(-end // BLOCK_BYTES)
        low, high = first * BLOCK_BYTES, min(self.size, last * BLOCK_BYTES)
        try:
            file = _open(self.path, self.checked)
            # Read rather than mapped: that keeps resident memory flat, and a cut-off file gives no SIGBUS.
            blocks = memoryview(os.pread(file.descriptor, high - low, low))
        except OSError as error:
            raise DamageError(f"{error.filename or self.path} cannot be read ({error.strerror}).") from error
        sound = len(blocks) == high - low
        if sound and self.checked:
            found = [zlib.crc32(blocks[at : at + BLOCK_BYTES]) for at in range(0, len(blocks), BLOCK_BYTES)]
            sound = found == file.sums[first:last].tolist()
        if not sound:
            raise DamageError(f"{self.path} is damaged.")
        return bytes(blocks[start - low : end - low])


def has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


class _OpenFile:
    def __init__(self, path: Path, checked: bool) -> None:
        sums = checksums_path(path).read_bytes() if checked else b""
        self.sums = np.frombuffer(sums, "<u4", len(sums) // 4)
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


_open = functools.lru_cache(maxsize=128)(_OpenFile)
