"""Keeps the cache's copies of local files from those who may not read the files themselves."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_SHARED_FOLDERS = ("sources", "text", "splits", "tokenizers", "shards")
_users_umask: ContextVar[int] = ContextVar("users_umask")


def modes_to_withhold(files: Iterable[Path], root: Path) -> int:
    """The permission bits of the cache's group and of others, unless they can reach and read every file."""
    nearest = next(folder for folder in (root, *root.parents) if os.access(folder, os.F_OK)).stat()
    group = nearest.st_gid if nearest.st_mode & stat.S_ISGID else os.getegid()
    needs = {file.resolve(): stat.S_IROTH for file in files}
    # A folder that holds the cache too guards both alike.
    folders = {folder for file in needs for folder in file.parents} - set(root.resolve().parents)
    withheld = 0
    for path, need in (needs | dict.fromkeys(folders, stat.S_IXOTH)).items():
        found = path.stat()
        if not found.st_mode & need:
            withheld |= stat.S_IRWXO
        if not found.st_mode & (need << 3 if found.st_gid == group else need):
            withheld |= stat.S_IRWXG
    return withheld


@contextmanager
def withholding(modes: int, root: Path) -> Iterator[None]:
    """A block whose new files in the cache lack these `modes`. A block within it has its own."""
    with suppress(OSError):  # A finished cache may be read-only.
        for name in _SHARED_FOLDERS:
            (root / name).mkdir(parents=True, exist_ok=True)
    outer = os.umask(0o077)
    token = _users_umask.set(usual := _users_umask.get(outer))
    os.umask(usual | modes)
    try:
        yield
    finally:
        os.umask(outer)
        _users_umask.reset(token)


def restrict(paths: Iterable[Path], modes: int) -> None:
    """Takes these `modes` from paths that were made while their source was more widely readable."""
    for path in paths:
        with suppress(OSError):  # It is gone, or another user's.
            if (mode := stat.S_IMODE(path.stat().st_mode)) & modes:
                path.chmod(mode & ~modes)
