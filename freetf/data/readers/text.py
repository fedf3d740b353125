"""From a file, compressed or not, to text."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from freetf.errors import UserError

# UTF-32's marks come first, since one of them starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY_STARTS = (b"%PDF-", b"\xff\xd8\xff", b"\x89PNG")
_HEAD_BYTES = 1 << 10


def _open_zstd(path: Path) -> IO[bytes]:
    import pyarrow  # The zstandard package's stream reader takes a cut-off file for a whole one.

    return pyarrow.input_stream(str(path), compression="zstd")


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def format_suffix(path: Path) -> str:
    """The suffix .csv, for both a.csv and A.CSV.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    decompress = _DECOMPRESSORS.get(path.suffix.lower())
    try:
        with decompress(path) if decompress else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "strerror", None):
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error  # type: ignore[union-attr]
        raise UserError(f"{path} is cut off or damaged ({error}). Copy or download it again.") from error


def _head(path: Path, encoding: str | None) -> tuple[bytes, str]:
    """The first bytes, and the encoding to read them in. A byte order mark overrides `encoding`."""
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    return head, next((name for mark, name in _MARKS.items() if head.startswith(mark)), encoding or "utf-8")


def looks_binary(path: Path, encoding: str | None) -> bool:
    head, name = _head(path, encoding)
    return "\0" in head.decode(name, "ignore") or head.startswith(_BINARY_STARTS)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Lines end in "\\n", however they were saved."""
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


def _undecodable_line(path: Path, encoding: str) -> int:
    line = 1
    with open_bytes(path) as file, suppress(UnicodeError), io.TextIOWrapper(file, encoding) as text:
        try:
            while piece := text.readline(1 << 16):
                line += piece.endswith("\n")
        except UnicodeDecodeError as error:  # It holds the block of bytes that was being read.
            line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    return line
