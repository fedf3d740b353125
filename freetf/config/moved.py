"""Finds a run's data again after its project folder has moved. Importing this does not load torch."""

import glob
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from freetf.data.config import BUILT_IN_TOKENIZERS, DataConfig, SourceConfig


def relocated(data: DataConfig, run: Path) -> DataConfig:
    """A run's stored `data`, with each path that is gone replaced by its match near the run folder.

    That finds the data of a project that has moved; the run's fingerprint must confirm the guess.
    A cache whose place is gone gives way to the default one.
    """

    def found(path: str | None) -> str | None:
        return path and (_find(path, run) or path)

    def source(config: SourceConfig) -> Any:
        return replace(config, path=found(config.path), val_path=found(config.val_path))

    # Told by its folders for each version, since much else is called "cache".
    versions = data.cache_dir and _find(f"{data.cache_dir}/v[0-9]", run)
    cache = str(Path(versions).parent) if versions else data.cache_dir
    local = data.tokenizer not in BUILT_IN_TOKENIZERS and Path(data.tokenizer).is_absolute()
    return replace(
        source(data),
        sources={name: source(part) for name, part in data.sources.items()},
        tokenizer=str(found(data.tokenizer)) if local else data.tokenizer,
        cache_dir=cache if cache and Path(cache).parent.exists() else None,
    )


def _find(stored: str, run: Path) -> str | None:
    """The path if it exists, or else its longest end that does in a folder above the run."""
    path = Path(stored)
    ends = [path.relative_to(folder) for folder in reversed(path.parents)]
    above = dict.fromkeys([*run.absolute().parents[:-1], *run.resolve().parents[:-1]])
    moved = (folder / end for end in ends for folder in above)
    return next((str(found) for found in (path, *moved) if exists(found)), None)


def exists(path: Path) -> bool:
    """Whether the path exists, or as a glob matches anything."""
    base = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    return base == path or any(glob.iglob(str(path.relative_to(base)), root_dir=base, recursive=True))  # noqa: PTH207
