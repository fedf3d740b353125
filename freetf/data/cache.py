"""The cache folder: its keys, its locks, its notes, and its files with checksums."""

import functools
import hashlib
import json
import os
import re
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock, Timeout

from freetf.console import note_progress, progress
from freetf.distributed import is_first_rank
from freetf.errors import UserError
from freetf.io import WriteError, parse_json, replacing

T = TypeVar("T")


FORMAT_VERSION = 2

_looked_up: ContextVar[set[str]] = ContextVar("looked_up")


def cache_root(cache_dir: str | None) -> Path:
    """Each version of the format has a folder of its own, so versions can share a cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "freetf"
    return Path(cache_dir or default).expanduser().absolute() / f"v{FORMAT_VERSION}"


def in_version(entry: Path, version: int) -> Path:
    """Where that version keeps `entry`, which is ROOT/KIND/KEY."""
    root = entry.parents[1]
    return root.with_name(re.sub(r"^v\d+$", f"v{version}", root.name)) / entry.relative_to(root)


def digest(*parts: object) -> str:
    """16 hex digits that stand for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def write_note(path: Path, content: object, work: bool = True) -> None:
    """A note on finished `work` is progress, for which a cluster's job is requeued. Bookkeeping is none."""
    with replacing(path, locked=True, durable=False) as partial:  # Its checksum would tell of a crash.
        partial.write_text(json.dumps({"checksum": digest(content), "content": content}) + "\n")
    if work:
        note_progress()


def read_note(path: Path) -> Any:
    """None for a file that is missing or damaged: either way, what it described is built again."""
    try:
        note = parse_json(path.read_bytes())
    except (OSError, ValueError):
        return None
    if not (isinstance(note, dict) and note.keys() & {"checksum", "content"}):
        return note  # Version 1 has the content alone.
    return note.get("content") if note.get("checksum") == digest(note.get("content")) else None


@contextmanager
def recording_entries() -> Iterator[set[str]]:
    """Collects the entries that the block asks `find` for, as KIND/KEY."""
    token = _looked_up.set(entries := set[str]())
    try:
        yield entries
    finally:
        _looked_up.reset(token)


def find(entry: Path, load: Callable[[Path], T | None]) -> T | None:
    """What `load` makes of the entry, or else of its like in a cache of version 1."""
    _looked_up.get(set()).add(f"{entry.parent.name}/{entry.stem}")
    found = load(entry)
    return load(in_version(entry, 1)) if found is None else found


def cached_note(path: Path, make: Callable[[], object]) -> Any:
    """The content of a note, which the first process that misses it makes."""
    if (content := find(path, read_note)) is None:
        build_once(path, lambda: read_note(path) is not None, lambda: write_note(path, make()))
        content = read_note(path)
    return content


def build_once(target: Path, done: Callable[[], bool], build: Callable[[], None]) -> None:
    """Run `build` unless `done()`. Of several processes, one builds and the others wait for it."""
    if done():  # Before any lock, so that a finished cache may be read-only.
        return
    with writing_cache(target.parent):
        lock = FileLock(f"{target}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            with progress("Waiting for another process to prepare the data", announce=is_first_rank()):
                lock.acquire()
        try:
            if not done():
                build()
        finally:
            lock.release()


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
