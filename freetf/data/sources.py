"""Where documents come from, and how to tell cheaply that they have not changed."""

import hashlib
import os
import sysconfig
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from freetf.data.config import SourceConfig
from freetf.data.documents import Document, Record
from freetf.errors import UserError

_NOT_STDLIB = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}


class Source(NamedTuple):
    signature: object  # JSON-like; differs whenever the records may
    read: Callable[[], Iterator[Record]]


def open_source(config: SourceConfig) -> Source:
    if config.source != "stdlib":
        raise UserError(f"Unknown source {config.source}.")
    files = stdlib_files()
    return Source(
        [hashlib.sha256(f.read_bytes()).hexdigest() for f in files], lambda: map(_read_module, files)
    )


def stdlib_files() -> list[Path]:
    """The running Python's modules, less its tests and the files that record how it was built."""
    files = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = [name for name in folders if name not in _NOT_STDLIB and not name.startswith("config-")]
        files += [Path(folder, n) for n in names if n.endswith(".py") and not n.startswith("_sysconfigdata")]
    return sorted(files)


def _read_module(path: Path) -> Document:
    with tokenize.open(path) as file:
        return Document([file.read().encode()])
