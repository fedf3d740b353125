"""A run's default folder, and the folder that an earlier release gave to the same command."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from freetf.config.arguments import GROUPS
from freetf.config.identity import is_hashed, short_name
from freetf.config.moved import relocated
from freetf.config.schema import RunConfig, flatten
from freetf.data.config import DataConfig
from freetf.errors import UserError
from freetf.runs.folder import FORMAT_VERSION, RunFolder

# A command that leaves these out means the same by them in every release.
_STABLE = ("seed", "data.source")


def run_dir_of(settings: RunConfig, choices: dict[str, Any]) -> Path:
    """`run_dir`, or else a name that follows from the settings, so that the same command resumes."""
    if settings.run_dir:
        return Path(settings.run_dir).expanduser()
    model = Path(settings.init_from).name if settings.init_from else choices["model"]
    name = choices["recipe"].name or choices["experiment"] or f"{model}-{choices['data'] or 'stdlib'}"
    return Path("runs", re.sub(r"[^A-Za-z0-9_.-]", "_", f"{name}-{short_name(settings)}"))


def unfinished_runs(settings: RunConfig, choices: dict[str, Any]) -> list[Path]:
    """The runs that this command may have begun under an earlier release, in another default folder.

    Defaults, presets and the hash may all have changed since, so only what the user gave is compared.
    """
    run_dir = run_dir_of(settings, choices)
    if settings.run_dir or RunFolder(run_dir).holds_work():
        return []
    given = [key for key in (*choices["given"], *_STABLE) if key not in GROUPS]
    if choices["optimizer"]:
        given.append("optimizer.name")
    found = []
    for path in sorted(run_dir.parent.glob(f"{run_dir.name.rpartition('-')[0]}-??????")):
        with suppress(UserError, TypeError):  # a damaged run, which could not be resumed
            if _is_left_unfinished(folder := RunFolder(path)) and _agrees(folder, settings, given):
                found.append(path)
    return found


def _is_left_unfinished(folder: RunFolder) -> bool:
    earlier = folder.record()["format_version"] < FORMAT_VERSION
    return earlier and folder.holds_work() and folder.model_step() != folder.settings()["train"]["steps"]


def _agrees(folder: RunFolder, settings: RunConfig, given: Collection[str]) -> bool:
    stored = folder.settings()
    old = flatten(stored | {"data": asdict(relocated(DataConfig(**stored["data"]), folder.path))})
    new = flatten(asdict(settings) | {"data": asdict(settings.data.absolute())})
    sections = tuple(f"{key}." for key in given)
    return old.get("init_from") == settings.init_from and all(
        old.get(key, value) == value
        for key, value in new.items()
        if is_hashed(key, settings) and f"{key}.".startswith(sections)
    )
