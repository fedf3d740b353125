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
from typing import Any, NamedTuple

from freetf.data.cache import digest
from freetf.data.config import SourceConfig
from freetf.data.readers.arrow import without_other_splits
from freetf.data.readers.files import (
    ARROW,
    NOTEBOOK,
    find_files,
    find_files_with_repeats,
    held_out_files,
    read_files,
)
from freetf.data.readers.hf_datasets import dataset_sections, looks_like_glob
from freetf.data.readers.hf_datasets import pin_revision as pin_revision
from freetf.data.readers.records import Document, Record, Section, Skip
from freetf.data.readers.text import format_suffix
from freetf.errors import UserError

HASHED_BYTES = 64 << 20
SECTION_BYTES = 4 << 20  # Smaller files are read together.
_MAX_SECTIONS = 1 << 14
READERS_REVISION = 5  # Raise it when some file comes to be read differently.
_NOT_STDLIB = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}


class Source(NamedTuple):
    signature: object  # JSON-like; differs whenever the records may
    size: int | None  # bytes of its files; None on the hub
    sections: Callable[[str | None], AbstractContextManager[list[Section]]]  # at this commit of the hub


def open_source(config: SourceConfig, cache: Path, revision: int = READERS_REVISION) -> Source:
    """`cache` is left out, should it lie inside a folder of data."""
    if config.source == "stdlib":
        modules = _stdlib_files()
        whole = Section(["stdlib", _signature(modules)], partial(read_modules, modules))
        return Source(whole.signature, 0, lambda _: nullcontext([whole]))
    config = config.absolute()
    files, hidden = find_files(config.path, cache) if config.path else ([], 0)
    described = _describe(config, files, hidden)
    signature = [revision, config.prompt_template, *described]
    sizes = {file: file.stat().st_size for file in files}
    if config.source == "files" or files == [Path(config.path or "")]:
        kept, splits = without_other_splits(files)
        skips = [Skip("hidden file or folder")] * hidden + [Skip("split other than 'train'")] * splits
        if held_out := [] if config.all_splits else held_out_files(kept):
            kept = sorted(set(kept) - set(held_out))
            skips += [Skip("test or validation file, which data.val_path can name")] * len(held_out)
        signature.append(None if kept == files else [file.parts[-2:] for file in kept])
        settings, signatures = signature[:3], dict(zip(files, described[-1], strict=True))
        sections, alone = [], len(kept) == 1
        for number, group in enumerate(_groups(kept, sizes)):
            own = [
                settings,
                alone,
                None if number else [hidden, splits + len(held_out)],
                [signatures[file] for file in group],
            ]
            sections.append(Section(own, partial(read_files, group, [] if number else skips, config, alone)))
        return Source(signature, sum(sizes.values()), lambda _: nullcontext(sections))

    def at(commit: str | None) -> AbstractContextManager[list[Section]]:
        pinned = replace(config, hub_revision=commit or config.hub_revision)
        return dataset_sections(pinned, digest(signature, commit))

    return Source(signature, sum(sizes.values()) if files else None, at)


def _groups(files: Sequence[Path], sizes: dict[Path, int]) -> list[list[Path]]:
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


def earlier_signature(config: SourceConfig, cache: Path) -> object:
    """The signature that revision 2 of the readers gave to these files or this dataset."""
    files, hidden = find_files_with_repeats(config.path, cache) if config.path else ([], 0)
    return [2] * (config.source == "files") + _describe(config, files, hidden)


def changes_in_reading(config: SourceConfig, cache: Path) -> list[str]:
    """What revision 2 of the readers did otherwise with these files, their fields aside."""
    if not config.path:
        return []
    if config.source == "hf":
        return ["The dataset's path is no longer taken for a glob."] * looks_like_glob(config.path)
    files, repeated = find_files(config.path, cache)[0], find_files_with_repeats(config.path, cache)[0]
    notebooks = not config.pairs and NOTEBOOK in map(format_suffix, files)
    applies = {
        "A file that links lead to more than once is now read once.": len(repeated) > len(files),
        "A notebook is now read as the text of its cells, and not as JSON.": notebooks,
        "An Arrow file is now read, and no longer skipped.": any(format_suffix(f) in ARROW for f in files),
    }
    return [change for change, found in applies.items() if found]


def _describe(config: SourceConfig, files: Sequence[Path], hidden: int) -> list[Any]:
    settings = [
        config.source,
        config.encoding,
        config.text_field,
        config.prompt_field,
        config.completion_field,
    ]
    if config.source == "files":
        return [settings, hidden, _signature(files)]
    dataset = [config.hub_name, config.hub_config, config.hub_split, config.hub_revision]
    names = [str(file) for file in files]  # In a dataset repository, names decide the splits.
    return [settings, dataset, names, _signature(files)]


def _signature(files: Sequence[Path]) -> list[object]:
    """The first HASHED_BYTES of files by content, the rest by size and times.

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
