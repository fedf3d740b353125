"""Writing pages and pictures without losing a file of the user's."""

import tempfile
from pathlib import Path

from freetf.errors import UserError
from freetf.report.canvas import MARK
from freetf.storage import replacing, write_error

HEAD = 256  # bytes within which our files carry the mark


def check_drawing(path: Path) -> None:
    """Fails early if a file cannot go to `path`, or if one is there that freetf did not draw."""
    try:
        if path.exists():
            with path.open("rb") as file:
                if MARK.encode() not in file.read(HEAD):
                    raise UserError(f"{path} is not from freetf, and would be lost: choose another --out.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir():
            raise UserError(f"{folder} is a file: give --out a folder.")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise write_error(path, error) from error


def write_drawing(path: Path, data: bytes) -> None:
    check_drawing(path)
    with replacing(path) as partial:
        partial.write_bytes(data)
