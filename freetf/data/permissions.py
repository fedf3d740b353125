"""Keeps the cache's copies of local files from those who may not read the files themselves."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from freetf.data.cache import cache_root
from freetf.data.config import DataConfig
from freetf.data.readers.files import find_files
from freetf.errors import UserError

_FOLDERS = ("sources", "text", "splits", "tokenizers", "shards", "uses")


@contextmanager
def private_cache_files(config: DataConfig) -> Iterator[Callable[[Iterable[Path]], None]]:
    """A block whose new files are no more widely readable than the data's.

    It yields a function that restricts existing paths likewise.
    """
    root, files = cache_root(config.cache_dir), []
    with suppress(OSError):  # These are every user's. A finished cache may be read-only.
        for name in _FOLDERS:
            (root / name).mkdir(parents=True, exist_ok=True)
    for source in config.parts().values():
        for path in filter(None, (source.path, source.val_path)):
            with suppress(UserError):  # The reader names the key.
                files += find_files(path, root)[0]
    withheld = _modes_to_withhold(files, root)
    usual = os.umask(0o077)
    os.umask(usual | withheld)
    try:
        yield partial(_restrict, withheld)
    finally:
        os.umask(usual)


def _restrict(modes: int, paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # It is gone, or another user's.
            if (mode := stat.S_IMODE(path.stat().st_mode)) & modes:
                path.chmod(mode & ~modes)


def _modes_to_withhold(files: Iterable[Path], cache: Path) -> int:
    """The modes of the cache's group and of others, unless they can reach and read every file."""
    inherits = cache.exists() and cache.stat().st_mode & stat.S_ISGID
    group = cache.stat().st_gid if inherits else os.getegid()
    needs = {file.resolve(): stat.S_IROTH for file in files}
    # A folder that holds the cache too guards both alike.
    folders = {folder for file in needs for folder in file.parents} - set(cache.resolve().parents)
    withheld = 0
    for path, need in (needs | dict.fromkeys(folders, stat.S_IXOTH)).items():
        found = path.stat()
        if not found.st_mode & need:
            withheld |= stat.S_IRWXO
        if not found.st_mode & (need << 3 if found.st_gid == group else need):
            withheld |= stat.S_IRWXG
    return withheld
