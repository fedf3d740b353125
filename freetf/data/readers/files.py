"""A user's files: which ones a path stands for, and how each is opened."""

import bz2
import glob
import gzip
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from freetf.errors import UserError
from freetf.io import read_json

TABLE_FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".parquet": "parquet",
}
_ZSTD = (".zst", ".zstd")
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BINARY_STARTS = (b"%PDF-", b"\xff\xd8\xff", b"\x89PNG")
_HEAD_BYTES = 1 << 10
_SPLIT_SUFFIXES = {*TABLE_FORMATS, ".txt", ".md", ".raw", ".tokens", ""}
# Source code has tests of its own. Not .cs, .pl and the like, which are also the codes of languages.
_CODE_SUFFIXES = {".py", ".pyi", ".ipynb", ".sh", ".bat", ".r", ".m", ".jl", ".lua", ".js", ".ts", ".go"}
_CODE_SUFFIXES |= {".rs", ".rb", ".java", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".yaml", ".yml", ".toml"}
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?)(set|data)?(?![a-z])")
_TRAIN_NAME = re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])")


def find_files(pattern: str, cache: Path) -> tuple[list[Path], int]:
    """The files of a path or glob, sorted and each once, and how many hidden entries its folders had."""
    base, rest = split_pattern(pattern)
    files, hidden = files_within(_glob(base, rest.parts, cache, set()), cache)
    if not files:
        raise UserError(f"No files found at {(base / rest).absolute()}. Check data.path.")
    # With its suffix: a download's link is read as a table, and the bare file behind it is not.
    first_names = {(file.resolve(), format_suffix(file)): file for file in reversed(files)}
    return sorted(first_names.values()), hidden


def split_pattern(pattern: str) -> tuple[Path, Path]:
    """The part of a path that exists, taken literally whatever brackets it holds, and the rest."""
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    base = next((folder for folder in (path, *path.parents) if os.path.lexists(folder)), Path())
    return base, path.relative_to(base)


def _glob(base: Path, parts: Sequence[str], cache: Path, seen: set[tuple[Path, int]]) -> Iterator[Path]:
    """The matches, entering each folder once. The library's `**` follows no link, or loops of them."""
    if not parts:
        yield base
    elif base.is_dir() and (visit := (base.resolve(), len(parts))) not in seen:
        seen.add(visit)
        if deep := parts[0] == "**":
            yield from _glob(base, parts[1:], cache, seen)
        for name in sorted(glob.glob("*/" if deep else parts[0], root_dir=base)):  # noqa: PTH207
            if not (deep and _is_output(base / name, cache)):
                yield from _glob(base / name, parts if deep else parts[1:], cache, seen)


def files_within(matches: Iterable[Path], cache: Path) -> tuple[list[Path], int]:
    """The matches that are files, the files within those that are folders, and the count of hidden ones."""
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


def _is_output(folder: Path, cache: Path) -> bool:
    """Whether freetf writes the folder, which a job may do inside its own data."""
    is_run = (folder / "run.json").is_file() and (folder / "checkpoints").is_dir()
    return is_run or folder.parts[-2:] == ("runs", "sweep-logs") or folder.resolve() == cache.resolve()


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
            or format_suffix(file) in TABLE_FORMATS
            or _HELD_OUT_NAME.fullmatch(name.partition(".")[0])
            or {"test", "validation"} & {*Path(name).parts}
        )
    }
    others = {format_suffix(file) for file in files if file not in found}
    found = {file for file in found if training or format_suffix(file) in others}
    return sorted(found | _twins_of_training_files(files, base))


def _twins_of_training_files(files: Sequence[Path], base: str) -> set[Path]:
    """Files of other suffixes that are named as a training file is, but for the split: test.en, ptb.valid."""
    known = _SPLIT_SUFFIXES | _CODE_SUFFIXES
    names = {f: str(f.relative_to(base)).lower() for f in files if format_suffix(f) not in known}

    def patterns(split: re.Pattern[str], name: str) -> set[tuple[str, str]]:
        return {(name[: word.start()], name[word.end() :]) for word in split.finditer(name)}

    training = {pattern for name in names.values() for pattern in patterns(_TRAIN_NAME, name)}
    return {file for file, name in names.items() if training & patterns(_HELD_OUT_NAME, name)}


def without_other_splits(files: Sequence[Path]) -> tuple[list[Path], int]:
    """The files, with only the training data of each `save_to_disk` folder; and a count of other splits."""
    found = {(file.parent, file.name) for file in files}
    described = {folder for folder, name in found if name == "dataset_info.json"}
    saved = {folder for folder in described if (folder, "state.json") in found}
    parents = {folder for folder, name in found if name == "dataset_dict.json"}
    others = {folder for folder in saved if folder.parent in parents and folder.name != "train"}
    data = {file for folder in saved - others for file in _saved_files(folder)}
    kept = [file for file in files if file in data or file.parent not in saved]
    return [file for file in kept if file.name != "dataset_dict.json"], len(others)


def _saved_files(folder: Path) -> list[Path]:
    try:
        files = [folder / file["filename"] for file in read_json(folder / "state.json")["_data_files"]]
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / 'state.json'} lists no data files. Save the dataset again.") from error
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"{missing[0]} is missing from its dataset. Copy or save the dataset again.")
    return files


def format_suffix(path: Path) -> str:
    """The suffix that names a file's format: .csv for both a.csv and A.CSV.gz."""
    return (path.with_suffix("") if path.suffix.lower() in (*_OPENERS, *_ZSTD) else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed as its suffix says."""
    suffix = path.suffix.lower()
    try:
        with _open_zstd(path) if suffix in _ZSTD else _OPENERS.get(suffix, open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "strerror", None):
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error  # type: ignore[union-attr]
        raise UserError(f"{path} is cut off or damaged ({error}). Copy or download it again.") from error


def _open_zstd(path: Path) -> IO[bytes]:
    import pyarrow  # The zstandard package's stream reader takes a cut-off file for a whole one.

    return pyarrow.input_stream(str(path), compression="zstd")


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """The file's text, whose lines end in "\\n" however they were saved."""
    head, name = _head(path, encoding)
    # UTF-16 without a mark is often valid UTF-8, in which every other character is NUL.
    if "\0" in head.decode(name, "ignore"):
        raise UserError(
            f"{path}, line 1: NUL characters, so it is not {name} text. "
            "Save it as UTF-8, or set data.encoding (to utf-16-le, for example)."
        )
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding=name)
    except UnicodeError as error:
        raise UserError(
            f"{path}, line {_undecodable_line(path, name)}: not valid {name.removesuffix('-sig')}. "
            "Save it as UTF-8, or set data.encoding (to cp1252, for example)."
        ) from error


def looks_binary(path: Path, encoding: str | None) -> bool:
    head, name = _head(path, encoding)
    return "\0" in head.decode(name, "ignore") or head.startswith(_BINARY_STARTS)


def _head(path: Path, encoding: str | None) -> tuple[bytes, str]:
    """The first bytes, and the encoding to read them in. A byte order mark overrides `encoding`."""
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    detected = json.detect_encoding(head)  # It gives these three names for a mark, and guesses the others.
    return head, detected if detected in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"


def _undecodable_line(path: Path, encoding: str) -> int:
    line = 1
    with open_bytes(path) as file, suppress(UnicodeError), io.TextIOWrapper(file, encoding) as text:
        try:
            while piece := text.readline(1 << 16):
                line += piece.endswith("\n")
        except UnicodeDecodeError as error:  # It holds the block of bytes that was being read.
            line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    return line
