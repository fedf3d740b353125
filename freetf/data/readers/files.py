"""Finds a user's files, and hands each to the reader of its format."""

import glob
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from freetf.data.config import SourceConfig
from freetf.data.readers.arrow import read_arrow, read_parquet
from freetf.data.readers.delimited import read_delimited
from freetf.data.readers.json_values import read_json_values
from freetf.data.readers.records import Document, Record, Skip
from freetf.data.readers.text import format_suffix, looks_binary, open_text
from freetf.errors import UserError

NOTEBOOK = ".ipynb"


def read_notebook(path: Path, encoding: str | None) -> Record:
    """The cells' sources, with a blank line between them. Outputs and attachments are left out."""
    with open_text(path, encoding) as file:
        text = file.read()
    if not text.strip():
        return Skip("empty file")
    try:
        # A source is a string, or a list of its lines.
        sources = ["".join(cell["source"]).strip("\n") for cell in json.loads(text)["cells"]]
        return Document(["\n\n".join(source for source in sources if source.strip()).encode()])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged, or is not a notebook of format 4. "
            "Save it again with Jupyter, or leave it out of data.path."
        ) from error


_CHUNK_CHARS = 1 << 18
ARROW = (".arrow", ".feather")
_TABLE_READERS = {
    ".json": read_json_values,
    ".jsonl": read_json_values,
    ".ndjson": read_json_values,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": read_parquet,
    **dict.fromkeys(ARROW, read_arrow),
}
_SPLIT_SUFFIXES = {*_TABLE_READERS, ".txt", ".md", ".raw", ".tokens", ""}  # Source code has tests of its own.
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?)(set|data)?(?![a-z])")
_TRAIN_NAME = re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])")


def find_files(pattern: str, cache: Path) -> tuple[list[Path], int]:
    """The files of a path or glob, sorted and each once, and how many hidden entries its folders had."""
    base, rest = _split(pattern)
    files, hidden = _files_within(_glob(base, rest.parts, cache, set()), cache)
    if not files:
        raise UserError(f"No files found at {(base / rest).absolute()}. Check data.path.")
    # With its suffix: a download's link is read as a table, and the bare file behind it is not.
    first_names = {(file.resolve(), format_suffix(file)): file for file in reversed(files)}
    return sorted(first_names.values()), hidden


def held_out_files(files: Sequence[Path]) -> list[Path]:
    """The files that their names, or their folders' names, mark as test or validation data beside others.

    Prose may be called "the-test.txt". So a text needs a training file beside it, a name of one word, or a
    folder called test or validation.
    """
    base = os.path.commonpath([file.parent for file in files]) if files else ""
    names = {f: str(f.relative_to(base)).lower() for f in files if format_suffix(f) in _SPLIT_SUFFIXES}
    # In training_data/test.csv, beside train.csv, the folder's name says nothing.
    divided = {file.parent for file in names if _TRAIN_NAME.search(file.name.lower())}
    names |= {f: own for f in names if f.parent in divided and _HELD_OUT_NAME.search(own := f.name.lower())}
    training = {file for file, name in names.items() if _TRAIN_NAME.search(name)}
    found = {
        file
        for file, name in names.items()
        if file not in training
        and _HELD_OUT_NAME.search(name)
        and (
            training
            or format_suffix(file) in _TABLE_READERS
            or _HELD_OUT_NAME.fullmatch(name.partition(".")[0])
            or {"test", "validation"} & {*Path(name).parts}
        )
    }
    others = {format_suffix(file) for file in files if file not in found}
    return sorted(file for file in found if training or format_suffix(file) in others)


def _is_output(folder: Path, cache: Path) -> bool:
    """Whether freetf writes the folder, which a job may do inside its own data."""
    is_run = (folder / "run.json").is_file() and (folder / "checkpoints").is_dir()
    return is_run or folder.parts[-2:] == ("runs", "sweep-logs") or folder.resolve() == cache.resolve()


def find_files_with_repeats(pattern: str, cache: Path) -> tuple[list[Path], int]:
    """As revision 2 of the readers found them: once for each way that links lead to a file."""
    base, rest = _split(pattern)
    if not rest.parts:
        return _files_within([base], cache)
    names = glob.iglob(str(rest), root_dir=base, recursive=True)  # noqa: PTH207
    most = 256 + 64 * len(find_files(pattern, cache)[0])  # Two loops of links give names without end.
    return _files_within((base / name for name in itertools.islice(names, most)), cache)


def _split(pattern: str) -> tuple[Path, Path]:
    """The part that exists, which is taken literally whatever brackets it holds, and the rest."""
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    base = next((folder for folder in (path, *path.parents) if os.path.lexists(folder)), Path())
    return base, path.relative_to(base)


def _glob(base: Path, parts: Sequence[str], cache: Path, seen: set[tuple[Path, int]]) -> Iterator[Path]:
    """Enters each folder once. The library's `**` goes round loops of links, or follows no link at all."""
    if not parts:
        yield base
    elif base.is_dir() and (visit := (base.resolve(), len(parts))) not in seen:
        seen.add(visit)
        if deep := parts[0] == "**":
            yield from _glob(base, parts[1:], cache, seen)
        for name in sorted(glob.glob("*/" if deep else parts[0], root_dir=base)):  # noqa: PTH207
            if not (deep and _is_output(base / name, cache)):
                yield from _glob(base / name, parts if deep else parts[1:], cache, seen)


def _files_within(matches: Iterable[Path], cache: Path) -> tuple[list[Path], int]:
    files: set[Path] = set()
    seen, hidden = set[Path](), 0
    pending = sorted(matches, reverse=True)
    try:
        while pending:
            entry = pending.pop()
            if entry.is_file():
                files.add(entry)
            elif not entry.is_dir():
                raise UserError(f"{entry} is a broken link or not a regular file. Save its data to a file.")
            elif entry.resolve() not in seen and not _is_output(entry, cache):  # Links can form a loop.
                seen.add(entry.resolve())
                children = sorted(entry.iterdir(), reverse=True)
                visible = [child for child in children if not child.name.startswith((".", "__MACOSX"))]
                hidden += len(children) - len(visible)
                pending += visible
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return sorted(files), hidden


def read_files(
    files: Sequence[Path], skips: Sequence[Skip], config: SourceConfig, alone: bool
) -> Iterator[Record]:
    """`skips` come first. `alone` says whether the source has no other file."""
    yield from skips
    for path in files:
        suffix = format_suffix(path)
        if suffix in _TABLE_READERS:
            yield from _TABLE_READERS[suffix](path, config)
        elif suffix not in (".txt", ".md") and looks_binary(path, config.encoding):
            if alone:
                raise UserError(f"{path} is not text. Unpack it, or save it as text, JSONL, CSV or Parquet.")
            yield Skip(f"binary {suffix} file" if suffix else "binary file")
        elif config.pairs:
            yield Skip("plain text file, which has no prompt field")
        elif suffix == NOTEBOOK:
            yield read_notebook(path, config.encoding)
        else:
            yield Document(_chunks(path, config.encoding))


def _chunks(path: Path, encoding: str | None) -> Iterator[bytes]:
    with open_text(path, encoding) as file:
        while chunk := file.read(_CHUNK_CHARS):
            yield chunk.encode()
