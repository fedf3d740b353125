"""The folder of an export: it replaces nothing, and gets its files only once they are whole and checked."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from freetf.errors import UserError
from freetf.io import check_folder, partial_path, sync, writing
from freetf.weights.locating import BEST, CONFIG, RUN_CONFIG

_LEFTOVER = r"\.(export|model\.safetensors)\.[0-9a-f]{8}\.partial"  # of an export that was killed


def require_free(target: Path) -> None:
    """Refuses a folder that holds anything, that a run will use, or that cannot be written."""
    with writing(target):
        if target.exists() and not (
            target.is_dir() and all(re.fullmatch(_LEFTOVER, path.name) for path in target.iterdir())
        ):
            raise UserError(f"{target} already exists: choose a new folder.")
        if target.name in (BEST, "model") and (target.parent / RUN_CONFIG).is_file():
            raise UserError(f"{target} is a name that the run uses: choose another, such as best-model.")
    check_folder(target)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files move to `target` if the block succeeds. If not, nothing stays.

    It lies within `target`, which may be a mount point or the working directory, and so cannot be replaced.
    """
    require_free(target)
    stage = partial_path(target / "export")
    created = [folder for folder in (target, *target.parents) if not folder.exists()]
    try:
        with writing(target):
            for leftover in target.glob(".*.partial"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            stage.mkdir(parents=True)
            yield stage
            require_free(target)  # minutes may have passed
            files = sorted(stage.iterdir(), key=lambda path: path.name == CONFIG)  # it marks a whole folder
            for path in files:
                sync(path)
            for path in files:
                path.rename(target / path.name)
            sync(target)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        for folder in created:
            with suppress(OSError):  # it holds the export
                folder.rmdir()
