"""Turns files and datasets into documents. `open_source` is the way in.

Files are read with csv, json and pyarrow rather than `datasets`, whose loaders retype text ("NA"
becomes null, "007" a number, a date a timestamp), hold a whole text or JSON file in memory, and name
no line in their errors.
"""

import hashlib
import os
import sysconfig
import tokenize
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from freetf.data.cache import digest
from freetf.data.config import SourceConfig
from freetf.data.readers.arrow import dataset_sections, read_arrow, read_parquet
from freetf.data.readers.delimited import read_delimited
from freetf.data.readers.files import (
    TABLE_FORMATS,
    find_files,
    format_suffix,
    held_out_files,
    looks_binary,
    open_text,
    without_other_splits,
)
from freetf.data.readers.json_values import read_json_values, read_notebook
from freetf.data.readers.records import Document, Record, Section, Skip
from freetf.errors import UserError

READERS_REVISION = 5  # Raise it when some file comes to be read differently.
HASHED_BYTES = 64 << 20
SECTION_BYTES = 4 << 20  # Smaller files are read together.
_MAX_SECTIONS = 1 << 14
_CHUNK_CHARS = 1 << 18
_NOT_STDLIB = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
_READERS = {"json": read_json_values, "csv": read_delimited, "parquet": read_parquet, "arrow": read_arrow}


class Source(NamedTuple):
    """A body of documents that has been found, but not read."""

    signature: object  # JSON-like; differs whenever the records may
    size: int | None  # bytes of its files; None on the hub
    sections: Callable[[str | None], AbstractContextManager[list[Section]]]  # at this commit of the hub


def open_source(config: SourceConfig, cache: Path, revision: int = READERS_REVISION) -> Source:
    """The source that `config` names. The `cache` folder is left out, should it lie among the files."""
    if config.source == "stdlib":
        modules = _stdlib_files()
        whole = Section(["stdlib", _file_signatures(modules)], partial(read_modules, modules))
        return Source(whole.signature, 0, lambda _: nullcontext([whole]))
    config = config.absolute()
    files, hidden = find_files(config.path, cache) if config.path else ([], 0)
    signature = [revision, config.prompt_template, *source_signature(config, files, hidden)]
    if config.source == "files" or files == [Path(config.path or "")]:
        return _file_source(config, files, hidden, signature)

    def sections(commit: str | None) -> AbstractContextManager[list[Section]]:
        pinned = replace(config, hub_revision=commit or config.hub_revision)
        return dataset_sections(pinned, digest(signature, commit))

    return Source(signature, sum(file.stat().st_size for file in files) if files else None, sections)


def _file_source(config: SourceConfig, files: list[Path], hidden: int, signature: list) -> Source:
    """The training files, in sections that keep their signatures when other files change."""
    kept, splits = without_other_splits(files)
    held_out = set() if config.all_splits else set(held_out_files(kept))
    kept = [file for file in kept if file not in held_out]
    skips = [
        *[Skip("hidden file or folder")] * hidden,
        *[Skip("split other than 'train'")] * splits,
        *[Skip("test or validation file, which data.val_path can name")] * len(held_out),
    ]
    settings, signatures = signature[:3], dict(zip(files, signature[-1], strict=True))
    sizes = {file: file.stat().st_size for file in files}
    sections, alone = [], len(kept) == 1
    for number, group in enumerate(_groups(kept, sizes)):
        skipped = None if number else [hidden, splits + len(held_out)]
        read = partial(read_files, group, [] if number else skips, config, alone)
        sections.append(Section([settings, alone, skipped, [signatures[file] for file in group]], read))
    kept_names = None if kept == files else [file.parts[-2:] for file in kept]
    return Source([*signature, kept_names], sum(sizes.values()), lambda _: nullcontext(sections))


def _groups(files: Sequence[Path], sizes: dict[Path, int]) -> list[list[Path]]:
    """Consecutive files, of at least SECTION_BYTES in all."""
    # A power of two, so that a few more files seldom change the groups of the others.
    full = max(SECTION_BYTES, 1 << (sum(sizes.values()) // _MAX_SECTIONS).bit_length())
    groups: list[list[Path]] = [[]]
    size = 0
    for file in files:
        if size >= full:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += sizes[file]
    return groups


def read_files(
    files: Sequence[Path], skips: Sequence[Skip], config: SourceConfig, alone: bool, whole: bool = False
) -> Iterator[Record]:
    """The `skips`, then the records of each file. `alone` says whether the source has no other file.

    With `whole`, each row of a table comes as a `WholeRow`.
    """
    yield from skips
    for path in files:
        suffix = format_suffix(path)
        if suffix in TABLE_FORMATS:
            yield from _READERS[TABLE_FORMATS[suffix]](path, config, whole)
        elif suffix not in (".txt", ".md") and looks_binary(path, config.encoding):
            if alone:
                raise UserError(f"{path} is not text. Unpack it, or save it as text, JSONL, CSV or Parquet.")
            yield Skip(f"binary {suffix} file" if suffix else "binary file")
        elif config.pairs:
            yield Skip("plain text file, which has no prompt field")
        elif suffix == ".ipynb":
            yield read_notebook(path, config.encoding)
        else:
            yield Document(_chunks(path, config.encoding))


def _chunks(path: Path, encoding: str | None) -> Iterator[bytes]:
    with open_text(path, encoding) as file:
        while chunk := file.read(_CHUNK_CHARS):
            yield chunk.encode()


def source_signature(config: SourceConfig, files: Sequence[Path], hidden: int) -> list:
    """The keys that decide the records, and last a signature for each file. Cache keys are made of this."""
    settings = [
        config.source,
        config.encoding,
        config.text_field,
        config.prompt_field,
        config.completion_field,
    ]
    if config.source == "files":
        return [settings, hidden, _file_signatures(files)]
    dataset = [config.hub_name, config.hub_config, config.hub_split, config.hub_revision]
    names = [str(file) for file in files]  # In a dataset repository, names decide the splits.
    return [settings, dataset, names, _file_signatures(files)]


def _file_signatures(files: Sequence[Path]) -> list[object]:
    """A signature for each file: its hash within the first HASHED_BYTES, and after that its size and times.

    The change time moves with any write, and unlike the modification time it cannot be set back.
    A needless change of signature costs one more reading, but no tokenizing.
    """
    signature: list[object] = []
    room = HASHED_BYTES
    try:
        for file in files:
            stat = file.stat()
            if stat.st_size <= room:
                room -= stat.st_size
                with file.open("rb") as handle:
                    signature.append([file.suffixes, hashlib.file_digest(handle, "sha256").hexdigest()])
            else:
                signature.append([str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return signature


def _stdlib_files() -> list[Path]:
    """The running Python's modules, less its tests and the files that record how it was built."""
    files = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = [name for name in folders if name not in _NOT_STDLIB and not name.startswith("config-")]
        files += [Path(folder, n) for n in names if n.endswith(".py") and not n.startswith("_sysconfigdata")]
    return sorted(file for file in files if file.is_file())


def read_modules(paths: Sequence[Path]) -> Iterator[Record]:
    for path in paths:
        with tokenize.open(path) as file:
            yield Document([file.read().encode()])
