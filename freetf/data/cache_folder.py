"""The cache folder: its keys, its locks, and writes that are whole or absent."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from freetf.errors import UserError
from freetf.progress import progress

FORMAT_VERSION = 1


def cache_root(cache_dir: str | None) -> Path:
    """Each version of the format has a folder of its own, so versions can share a cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "freetf"
    return Path(cache_dir or default).expanduser().absolute() / f"v{FORMAT_VERSION}"


def digest(*parts: object) -> str:
    """16 hex digits that stand for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename. The caller holds a lock, so one temporary name is enough."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> Any:
    """None for a file that is missing or damaged: either way, what it described is built again."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def build_once(target: Path, done: Callable[[], bool], build: Callable[[], None]) -> None:
    """Run `build` unless `done()`. Of several processes, one builds and the others wait for it."""
    try:
        if done():  # Before any lock, so that a finished cache may be read-only.
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{target}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            with progress("Waiting for another process to prepare the data", announce=True):
                lock.acquire()
        try:
            if not done():
                build()
        finally:
            lock.release()
    except OSError as error:
        raise UserError(
            f"Cannot write to the data cache at {target.parent}: {error.strerror or error}. "
            "Set data.cache_dir to a writable folder with enough room."
        ) from error
