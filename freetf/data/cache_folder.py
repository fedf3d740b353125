"""The cache folder: its keys, its locks, and the notes that say what it holds."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from freetf.errors import UserError
from freetf.parsing import parse_json
from freetf.progress import progress
from freetf.storage import WriteError, replacing

FORMAT_VERSION = 1


def cache_root(cache_dir: str | None) -> Path:
    """Each version of the format has a folder of its own, so versions can share a cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "freetf"
    return Path(cache_dir or default).expanduser().absolute() / f"v{FORMAT_VERSION}"


def digest(*parts: object) -> str:
    """16 hex digits that stand for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def write_note(path: Path, value: object) -> None:
    with replacing(path, locked=True) as partial:
        partial.write_text(json.dumps(value, indent=1) + "\n")


def read_note(path: Path) -> Any:
    """None for a file that is missing or damaged: either way, what it described is built again."""
    try:
        return parse_json(path.read_bytes())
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
    except (OSError, WriteError) as error:
        cause = error.__cause__ if isinstance(error, WriteError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise UserError(
            f"Cannot write to the data cache at {target.parent}: {reason}. "
            "Set data.cache_dir to a writable folder with enough room."
        ) from error
