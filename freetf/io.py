"""Files: writing that survives a crash, and reading JSON and YAML with errors that explain themselves."""

import json
import os
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from freetf.errors import UserError


class WriteError(UserError):
    """The disk refused a file."""


class NewerFormatError(UserError):
    """A later release wrote the file. Unlike a damaged one, it must never be passed over."""


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Turns an OSError, in a block or a function that changes `path`, into an error that names the path."""
    try:
        yield path
    except OSError as error:
        raise WriteError(
            f"cannot write {path}: {error.strerror or error}. Check the folder's permissions and free space."
        ) from error


@contextmanager
def replacing(path: Path, locked: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yields a file name beside `path`, which takes its place only once it is whole.

    A caller that has `locked` out other writers always gets the same name, so killed ones leave no pile.
    A file that is not `durable` is not waited for, and may be damaged if the machine crashes.
    """
    partial = partial_path(path, "locked" if locked else None)
    with writing(path):
        _require_plain_file(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if path.exists():
                partial.chmod(partial.stat().st_mode & path.stat().st_mode)  # a private file stays private
            if durable:
                sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            sync(path.parent)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def sync(path: Path) -> None:
    """Waits until a file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def unique_suffix() -> str:
    return uuid.uuid4().hex[:8]


def partial_path(path: Path, suffix: str | None = None) -> Path:
    """A hidden name beside `path`, for a file or folder that is not whole."""
    return path.with_name(f".{path.name}.{suffix or unique_suffix()}.partial")


def file_crc32(path: Path, start: int = 0) -> int:
    """CRC-32 of a file's bytes from `start` on."""
    crc = 0
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


def read_json(
    path: Path, version: int | None = None, cure: str = "Restore it from a copy."
) -> dict[str, Any]:
    """A JSON object. With `version`, its `format_version` must be at most that."""
    try:
        value = parse_json(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). {cure}") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object. {cure}")
    if version is not None:
        found = value.get("format_version")
        if not isinstance(found, int):
            raise UserError(f"{path} has no format_version, so freetf did not write it. Check the path.")
        if found > version:
            raise NewerFormatError(
                f"{path} has format {found}, and this freetf reads up to {version}: upgrade it."
            )
    return value


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, with a ValueError for every fault."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deep") from None


def parse_yaml(text: str | bytes) -> Any:
    """`yaml.safe_load`, with a ValueError of one line for every fault."""
    import yaml

    try:
        return yaml.safe_load(text)  # the C loader would crash the process on deep nesting
    except RecursionError:
        raise ValueError("it is nested too deep") from None
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error


def check_output(path: Path, *marks: str | bytes) -> None:
    """Fails early if a file cannot be written to `path`, or would replace one of another kind.

    A file of the same kind has all `marks`: keys of its JSON object, or bytes among its first 256.
    """
    with writing(path):
        _require_plain_file(path)
        if path.exists() and path.stat().st_size and not all(_has_mark(path, mark) for mark in marks):
            raise UserError(f"{path} holds something else, which would be lost: choose another name.")
        _try_writing_in(path.absolute().parent)


def check_folder(path: Path) -> None:
    """Fails early if files cannot be written to the folder `path`, which need not exist yet."""
    with writing(path):
        _try_writing_in(path.absolute())


def _has_mark(path: Path, mark: str | bytes) -> bool:
    with path.open("rb") as file:
        head = file.read(256)
    try:
        return mark in head if isinstance(mark, bytes) else mark in read_json(path)
    except UserError:
        return False


def _try_writing_in(path: Path) -> None:
    folder = next(place for place in (path, *path.parents) if place.exists())
    if not folder.is_dir():
        raise UserError(f"{folder} is a file: name a folder.")
    tempfile.TemporaryFile(dir=folder).close()


def _require_plain_file(path: Path) -> None:
    """Refuses a link, a pipe or a device, which a rename would replace by a file."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        kind = "link" if path.is_symlink() else "folder" if path.is_dir() else "pipe or device"
        raise WriteError(f"{path} is a {kind}, which freetf does not replace: name a file.")
