"""The refusals that need no torch, which a command makes before it waits for that to load.

The library makes each of them again, and has the last word.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from freetf.config.identity import resolved_settings
from freetf.config.moved import exists
from freetf.config.schema import RunConfig
from freetf.errors import UserError
from freetf.io import check_folder
from freetf.runs.folder import RunFolder, read_state
from freetf.runs.fork import find_parent
from freetf.weights.checkpoint import list_checkpoints, read_manifest
from freetf.weights.locating import RUN_CONFIG, resolve


def check_run(settings: RunConfig, run_dir: Path) -> None:
    """Changes nothing in the run folder."""
    from freetf.runs.spec import make_spec

    folder = RunFolder(run_dir)
    if parent := find_parent(settings, folder):
        parent.refuse_if_unfit(run_dir, resolved_settings(make_spec(settings, parent.checkpoint)))
    if not folder.holds_work():
        check_folder(run_dir)
        return check_paths(settings)
    spec = make_spec(settings, folder.newest_described())
    folder.refuse_if_different(resolved_settings(spec))
    folder.refuse_if_locked()
    if not folder.names_its_data():
        raise UserError(f"the run in {run_dir} has a loader of your own: resume it with freetf.train.")
    with _not_said_again():
        fingerprint = spec.prepare_data(folder.begun()).fingerprint
        folder.refuse_if_different(resolved_settings(spec), fingerprint)
        if not _seems_resumable(run_dir, spec.settings.train.steps):
            folder.resume_point(resolved_settings(spec), fingerprint)


@contextmanager
def _not_said_again() -> Iterator[None]:
    """The library does the block's work again, and the command need not print its messages twice."""
    said, first = set[str](), True

    def is_news(record: logging.LogRecord) -> bool:
        if first:
            said.add(record.getMessage())
        return first or record.getMessage() not in said

    for handler in logging.getLogger("freetf").handlers:
        handler.addFilter(is_news)
    yield
    first = False


def check_paths(settings: RunConfig) -> None:
    """Of a run that has not begun."""
    if settings.init_from and not (settings.fork or settings.resume):
        check_name(settings.init_from)
    check_data(asdict(settings.data))
    tokenizer = settings.data.tokenizer
    if tokenizer.endswith(".json") and not (settings.init_from or settings.fork or _exists(tokenizer)):
        raise UserError(f"data.tokenizer={tokenizer} does not exist: give the path of a tokenizer.json.")


def check_name(name: str) -> None:
    """Of a run, a checkpoint or a model. A run's checkpoints are verified only when they are read."""
    if not os.path.isfile(Path(name).expanduser() / RUN_CONFIG):  # noqa: PTH113, which may raise
        resolve(name, weights=False)


def check_data(data: Mapping[str, Any]) -> None:
    """Whether something lies at each path among the `data` keys."""
    parts = {f"data.sources.{name}": part for name, part in data["sources"].items() if isinstance(part, dict)}
    for at, source in (parts or {"data": dict(data)}).items():
        for key in ("path", "val_path"):
            if isinstance(path := source.get(key), str) and not _exists(path):
                raise UserError(f"No files found at {Path(path).absolute()}. Check {at}.{key}.")


def _exists(path: str) -> bool:
    return exists(Path(os.path.expanduser(path)))  # noqa: PTH111, as Path's raises for an unknown user


def _seems_resumable(run_dir: Path, steps: int) -> bool:
    """By the sizes of the newest checkpoint's files, since their checksums may take minutes."""
    with suppress(UserError, OSError, LookupError, TypeError, AttributeError):
        newest = list(list_checkpoints(run_dir).values())[-1]
        files = read_manifest(newest)["files"]
        whole = all((newest / name).stat().st_size == found["bytes"] for name, found in files.items())
        return whole and read_state(newest).step < steps
    return False
