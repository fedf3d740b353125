"""The cache folder: its keys, its locks, and the notes that say what it holds."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from freetf.errors import UserError
from freetf.parsing import parse_json
from freetf.progress import note_progress, progress
from freetf.ranks import is_first_rank
from freetf.storage import WriteError, replacing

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
