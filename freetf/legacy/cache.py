"""Version 1 of the data cache. It has today's keys and shards, but no checksums, and may be read-only."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from freetf.errors import UserError
from freetf.io import parse_json

_MAX_SCANNED_TOKENS = 1 << 27


def v1_path(entry: Path) -> Path:
    """The place in version 1 of an entry ROOT/KIND/KEY."""
    return entry.parents[2] / "v1" / entry.parent.name / entry.name


def read_v1_note(path: Path) -> Any:
    """A note's content, which is the whole file; None if it is missing or damaged."""
    try:
        return parse_json(path.read_bytes())
    except (OSError, ValueError):
        return None


class V1File(NamedTuple):
    """A large file, of which only the size can be checked."""

    path: Path
    size: int

    def exists(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.size

    def read(self, start: int, end: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                found = file.read(end - start)
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be read ({error.strerror}). Run the command again."
            ) from error
        if len(found) < end - start:
            raise UserError(f"{self.path} is damaged. Run the same command again, which rebuilds it.")
        return found


def v1_shards_are_usable(folder: Path, highest_id: int) -> bool:
    """Whether all shards are there and, in a stream small enough to read whole, have plausible ids."""
    manifest = read_v1_note(folder / "manifest.json")
    if not (manifest and manifest["complete"]):
        return False
    scan = sum(shard["tokens"] for shard in manifest["shards"]) <= _MAX_SCANNED_TOKENS
    dtype = np.dtype(manifest["dtype"])
    for number, shard in enumerate(manifest["shards"]):
        tokens = V1File(folder / f"{number:06d}.tokens", shard["tokens"] * dtype.itemsize)
        flags = V1File(folder / f"{number:06d}.prompt", shard["tokens"])
        if not tokens.exists() or (manifest["pairs"] and not flags.exists()):
            return False
        if scan:
            ids = np.memmap(tokens.path, dtype, "r")
            markers = shard["documents"] + (number == 0 and "start_id" not in manifest)
            if ids.max() > highest_id or np.count_nonzero(ids == manifest["eos_id"]) != markers:
                return False
    return True


def find_v1_table(path: Path, row_bytes: int) -> tuple[V1File, int] | None:
    """A table of windows and its count of long pairs, if version 1 has written it."""
    if (facts := read_v1_note(path.with_suffix(".json"))) is None:
        return None
    table = V1File(path, facts["windows"] * row_bytes)
    return (table, facts["long_pairs"]) if table.exists() else None
