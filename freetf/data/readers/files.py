"""Finds a user's files, and hands each to the reader of its format."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from freetf.data.config import SourceConfig
from freetf.data.readers.arrow import read_parquet
from freetf.data.readers.delimited import read_delimited
from freetf.data.readers.json_values import read_json_values
from freetf.data.readers.records import Document, Record, Skip
from freetf.data.readers.text import format_suffix, looks_binary, open_text
from freetf.errors import UserError

_CHUNK_CHARS = 1 << 18
_TABLE_READERS = {
    ".json": read_json_values,
    ".jsonl": read_json_values,
    ".ndjson": read_json_values,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": read_parquet,
}


def find_files(pattern: str, cache: Path) -> tuple[list[Path], int]:
    """The files of a path or glob in sorted order, and how many hidden entries its folders had."""
    pattern = os.path.expanduser(pattern)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    path = Path(pattern)
    # Folders that exist are taken literally, whatever brackets their names hold.
    base = next((folder for folder in (path, *path.parents) if os.path.lexists(folder)), Path())
    matches = [path]
    if base != path:
        relative = str(path.relative_to(base))
        matches = [base / name for name in glob.glob(relative, root_dir=base, recursive=True)]  # noqa: PTH207
    files: set[Path] = set()
    seen, hidden = {cache.resolve()}, 0
    pending = sorted(matches, reverse=True)
    try:
        while pending:
            entry = pending.pop()
            if entry.is_file():
                files.add(entry)
            elif not entry.is_dir():
                raise UserError(f"{entry} is a broken link or not a regular file. Save its data to a file.")
            elif entry.resolve() not in seen:  # Links can form a loop.
                seen.add(entry.resolve())
                children = sorted(entry.iterdir(), reverse=True)
                visible = [child for child in children if not child.name.startswith((".", "__MACOSX"))]
                hidden += len(children) - len(visible)
                pending += visible
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not files:
        raise UserError(f"No files found at {path.absolute()}. Check data.path.")
    return sorted(files), hidden


def read_files(files: Sequence[Path], hidden: int, config: SourceConfig) -> Iterator[Record]:
    yield from [Skip("hidden file or folder")] * hidden
    for path in files:
        suffix = format_suffix(path)
        if suffix in _TABLE_READERS:
            yield from _TABLE_READERS[suffix](path, config)
        elif suffix not in (".txt", ".md") and looks_binary(path, config.encoding):
            if len(files) == 1:
                raise UserError(f"{path} is not text. Unpack it, or save it as text, JSONL, CSV or Parquet.")
            yield Skip(f"binary {suffix} file" if suffix else "binary file")
        elif config.pairs:
            yield Skip("plain text file, which has no prompt field")
        else:
            yield Document(_chunks(path, config.encoding))


def _chunks(path: Path, encoding: str | None) -> Iterator[bytes]:
    with open_text(path, encoding) as file:
        while chunk := file.read(_CHUNK_CHARS):
            yield chunk.encode()
