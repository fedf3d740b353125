"""Checks that the paths in a command exist, so that a typo is reported before torch has loaded."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from freetf.config.schema import RunConfig
from freetf.config.stored import exists
from freetf.errors import UserError
from freetf.weights.locating import RUN_CONFIG, resolve


def check_paths(settings: RunConfig) -> None:
    """Checks the starting model, the data and the tokenizer of a run that has not begun."""
    if settings.init_from and not (settings.fork or settings.resume):
        check_name(settings.init_from)
    check_data(asdict(settings.data))
    tokenizer = settings.data.tokenizer
    if tokenizer.endswith(".json") and not (settings.init_from or settings.fork or _exists(tokenizer)):
        raise UserError(f"data.tokenizer={tokenizer} does not exist: give the path of a tokenizer.json.")


def check_name(name: str) -> None:
    """Checks the name of a run, a checkpoint or a model. A run's checkpoints are verified when read."""
    if not os.path.isfile(Path(name).expanduser() / RUN_CONFIG):  # noqa: PTH113, which may raise
        resolve(name, weights=False)


def check_data(data: Mapping[str, Any]) -> None:
    """Checks each path among the `data` keys."""
    parts = {f"data.sources.{name}": part for name, part in data["sources"].items() if isinstance(part, dict)}
    for at, source in (parts or {"data": dict(data)}).items():
        for key in ("path", "val_path"):
            if isinstance(path := source.get(key), str) and not _exists(path):
                raise UserError(f"No files found at {Path(path).absolute()}. Check {at}.{key}.")


def _exists(path: str) -> bool:
    return exists(Path(os.path.expanduser(path)))  # noqa: PTH111, as Path's raises for an unknown user
