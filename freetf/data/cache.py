"""The cache folder: its keys, its locks, its notes (small JSON files), and its large files with checksums.

An entry is ROOT/KIND/KEY, where the key is a digest of all that decides the entry's content.
"""

import functools
import hashlib
import json
import os
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from freetf.console import note_progress, progress
from freetf.data.permissions import restrict, withholding
from freetf.distributed import is_first_rank
from freetf.errors import UserError
from freetf.io import WriteError, parse_json, replacing
from freetf.legacy.cache import V1File, read_v1_note, v1_path

FORMAT_VERSION = 2
BLOCK_BYTES = 1 << 14  # so small that every read can check the blocks it touches, in microseconds
_SCAN_BYTES = BLOCK_BYTES << 6

_used_entries: ContextVar[set[str]] = ContextVar("used_entries")


def cache_root(cache_dir: str | None) -> Path:
    """The folder of today's format. Each version has its own, so that versions can share a cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "freetf"
    return Path(cache_dir or default).expanduser().absolute() / f"v{FORMAT_VERSION}"


def digest(*parts: object) -> str:
    """16 hex digits of the SHA-256 of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def recording_entries() -> Iterator[set[str]]:
    """Collects the entries that the block passes to `using_entry`, as KIND/KEY."""
    token = _used_entries.set(entries := set[str]())
    try:
        yield entries
    finally:
        _used_entries.reset(token)


@contextmanager
def using_entry(entry: Path, withheld: int) -> Iterator[None]:
    """A block that opens or builds an entry, which is recorded as used, and loses the `withheld` modes."""
    _used_entries.get(set()).add(f"{entry.parent.name}/{entry.stem}")
    restrict([entry], withheld)
    with withholding(withheld, entry.parents[1]):
        yield


def write_note(path: Path, content: object, is_progress: bool = True) -> None:
    """Writes `content` with its checksum. A cluster's job is requeued only if it has made progress."""
    with replacing(path, locked=True, durable=False) as partial:  # Its checksum would tell of a crash.
        partial.write_text(json.dumps({"checksum": digest(content), "content": content}) + "\n")
    if is_progress:
        note_progress()


def read_note(path: Path) -> Any:
    """A note's content; None if it is missing or damaged, so that what it described is built again."""
    with suppress(OSError, ValueError):
        note = parse_json(path.read_bytes())
        if isinstance(note, dict) and note.get("checksum") == digest(note.get("content")):
            return note.get("content")
    return None


def note_once(path: Path, make: Callable[[], object]) -> Any:
    """A note's content, which the first process that misses it makes."""
    build_once(path, lambda: read_note(path) is not None, lambda: write_note(path, make()))
    return read_note(path)


def cached_note(entry: Path, withheld: int, make: Callable[[], object]) -> Any:
    """As `note_once`, for a note that is an entry of its own."""
    with using_entry(entry, withheld):
        return read_note(entry) or read_v1_note(v1_path(entry)) or note_once(entry, make)


def lock_for(target: Path) -> FileLock:
    """The lock that a process holds while it writes `target`."""
    return FileLock(f"{target}.lock")


def build_once(target: Path, done: Callable[[], bool], build: Callable[[], None]) -> None:
    """Runs `build` unless `done()`. Of several processes, one builds and the others wait for it."""
    if done():  # Before any lock, so that a finished cache may be read-only.
        return
    with writing_cache(target.parent):
        lock = lock_for(target)
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            with progress("Waiting for another process to prepare the data", announce=is_first_rank()):
                held = lock.acquire()
        with held:
            if not done():
                build()


@contextmanager
def writing_cache(folder: Path) -> Iterator[None]:
    """A block that writes to `folder`. The system's refusal becomes an error that names the cure."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, WriteError) as error:
        cause = error.__cause__ if isinstance(error, WriteError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise UserError(
            f"Cannot write to the data cache at {folder}: {reason}. "
            "Set data.cache_dir to a writable folder with enough room."
        ) from error


class DamageError(UserError):
    """A file of the cache does not hold what was written to it."""

    def __init__(self, message: str) -> None:
        # A DataLoader raises its worker's error anew, with the whole traceback for a message.
        super().__init__(message.rpartition(f"{type(self).__name__}: ")[2].strip())


class CheckedFile(NamedTuple):
    """A file of `size` bytes, with a CRC-32 for each block in NAME.crc."""

    path: Path
    size: int

    def exists(self) -> bool:
        """Whether the file is there at its full size. It is not read."""
        sizes = {self.path: self.size, _checksums_path(self.path): 4 * -(-self.size // BLOCK_BYTES)}
        return all(path.is_file() and path.stat().st_size == size for path, size in sizes.items())

    def read(self, start: int, end: int) -> bytes:
        """The bytes [start, end). A damaged file is set aside, so that the next job builds it again."""
        try:
            if (found := self._read(start, end)) is None:
                _open.cache_clear()  # The file may have been rebuilt since it was opened.
                found = self._read(start, end)
        except OSError as error:
            raise DamageError(
                f"{error.filename or self.path} cannot be read ({error.strerror}). "
                "Run the same command again, which rebuilds what is missing."
            ) from error
        if found is not None:
            return found
        try:
            with suppress(FileNotFoundError):  # Another process was first.
                self.path.replace(_aside_path(self.path))
        except OSError as error:
            raise DamageError(
                f"{self.path} is damaged, and cannot be set aside ({error.strerror}). "
                "Have it removed, or set data.cache_dir to another folder."
            ) from error
        raise DamageError(f"{self.path} is damaged. Run the same command again, which rebuilds it.")

    def _read(self, start: int, end: int) -> bytes | None:
        first, last = start // BLOCK_BYTES, -(-end // BLOCK_BYTES)
        low, high = first * BLOCK_BYTES, min(self.size, last * BLOCK_BYTES)
        file = _open(self.path)
        # Read rather than mapped: that keeps resident memory flat, and a cut-off file gives no SIGBUS.
        blocks = memoryview(os.pread(file.descriptor, high - low, low))
        sums = [zlib.crc32(blocks[at : at + BLOCK_BYTES]) for at in range(0, len(blocks), BLOCK_BYTES)]
        if len(blocks) != high - low or sums != file.sums[first:last].tolist():
            return None
        return bytes(blocks[start - low : end - low])


CacheFile = CheckedFile | V1File


@contextmanager
def writing_checked(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file that becomes `path`, with its checksums, once it is whole. The caller holds the lock."""
    with replacing(path, locked=True) as partial:
        with partial.open("wb") as file:
            yield file
        with partial.open("rb") as file, replacing(_checksums_path(path), locked=True, durable=False) as crc:
            sums = map(zlib.crc32, iter(lambda: file.read(BLOCK_BYTES), b""))
            crc.write_bytes(np.fromiter(sums, "<u4").tobytes())
    _aside_path(path).unlink(missing_ok=True)


def set_aside_all_damaged(files: Sequence[CacheFile]) -> None:
    """If one of an entry's files was set aside, checks the others, so that one rebuild mends them all."""
    if not any(_aside_path(file.path).exists() for file in files):
        return
    _open.cache_clear()
    for file in files:
        with suppress(DamageError):
            for start in range(0, file.size, _SCAN_BYTES):
                file.read(start, min(file.size, start + _SCAN_BYTES))


def _checksums_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc")


def _aside_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.damaged")


class _OpenFile:
    def __init__(self, path: Path) -> None:
        sums = _checksums_path(path).read_bytes()
        self.sums = np.frombuffer(sums, "<u4", len(sums) // 4)
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


_open = functools.lru_cache(maxsize=128)(_OpenFile)
