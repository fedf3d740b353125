"""The token stream on disk, as raw little-endian ids in shards with a manifest."""

import bisect
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from freetf.data.cache_folder import FORMAT_VERSION, read_note
from freetf.data.checksums import CheckedFile, DamageError
from freetf.data.examples import OPENS, UNSCORED
from freetf.errors import UserError

MANIFEST = "manifest.json"
_SCANNED_TOKENS = 1 << 27


def shard_path(folder: Path, number: int, kind: str) -> Path:
    """`kind` is "tokens", or "prompt" for the flags that go with them."""
    return folder / f"{number:06d}.{kind}"


def shard_files(
    folder: Path, manifest: Mapping[str, Any], number: int, shard: Mapping[str, int]
) -> list[CheckedFile]:
    """The ids, and the flags if there are any."""
    widths = {"tokens": np.dtype(manifest["dtype"]).itemsize} | ({"prompt": 1} if manifest["pairs"] else {})
    return [
        CheckedFile(shard_path(folder, number, kind), shard["tokens"] * width, manifest["format_version"] > 1)
        for kind, width in widths.items()
    ]


def is_complete(folder: Path) -> bool:
    """Whether every file is there at its full size."""
    manifest = read_note(folder / MANIFEST)
    return bool(manifest and manifest["complete"]) and all(
        file.exists()
        for number, shard in enumerate(manifest["shards"])
        for file in shard_files(folder, manifest, number, shard)
    )


def is_plausible(folder: Path, highest_id: int) -> bool:
    """As much of a check as shards of version 1 allow, if they are small enough to be read whole."""
    manifest = read_note(folder / MANIFEST)
    if sum(shard["tokens"] for shard in manifest["shards"]) > _SCANNED_TOKENS:
        return True
    for number, shard in enumerate(manifest["shards"]):
        ids = np.memmap(shard_path(folder, number, "tokens"), manifest["dtype"], "r")
        markers = shard["documents"] + (number == 0 and "start_id" not in manifest)
        if ids.max() > highest_id or np.count_nonzero(ids == manifest["eos_id"]) != markers:
            return False
    return True


def _refuse(number: int, error: DamageError) -> None:
    raise DamageError(f"{error} Run the command again, which rebuilds it.") from error


class TokenStream:
    """A marker, then each document followed by a marker. Pickles without its tokens.

    With a `start_id`, that comes before each document, and takes the place of the first marker. A `marked`
    stream has no markers but the documents' own, and a flag on the first token of each. `repair` is called
    with the number of a shard that a read finds damaged.
    """

    def __init__(self, folder: Path, repair: Callable[[int, DamageError], None] = _refuse) -> None:
        manifest = read_note(folder / MANIFEST) or {}
        if not (manifest.get("complete") and 1 <= manifest.get("format_version", 0) <= FORMAT_VERSION):
            raise UserError(f"{folder} holds no complete shards of format 1 or {FORMAT_VERSION}. Delete it.")
        self.folder, self._repair = folder, repair
        self.pairs: bool = manifest["pairs"]
        self.marked: bool = manifest.get("marked", False)
        self.eos_id: int = manifest["eos_id"]
        self.start_id: int | None = manifest.get("start_id")
        self.opening: str | None = manifest.get("opening")
        self._dtype = np.dtype(manifest["dtype"])
        self._starts = [0, *itertools.accumulate(shard["tokens"] for shard in manifest["shards"])]
        self._files = [shard_files(folder, manifest, *numbered) for numbered in enumerate(manifest["shards"])]

    def __len__(self) -> int:
        return self._starts[-1]

    def ids(self, start: int, end: int) -> np.ndarray:
        """(end - start,) token ids."""
        return self._read(0, self._dtype, start, end)

    def is_prompt(self, start: int, end: int) -> np.ndarray:
        """(end - start,) bool."""
        return self._flag(UNSCORED, start, end) if self.pairs else np.zeros(end - start, dtype=bool)

    def opens(self, start: int, end: int) -> np.ndarray:
        """(end - start,) bool, True on each document's first token. Only for a marked stream."""
        return self._flag(OPENS, start, end)

    def _flag(self, bit: int, start: int, end: int) -> np.ndarray:
        return self._read(1, np.dtype("u1"), start, end) & bit != 0

    def _read(self, which: int, dtype: np.dtype, start: int, end: int) -> np.ndarray:
        found = bytearray()
        while start < end:
            number = bisect.bisect_right(self._starts, start) - 1
            origin, stop = self._starts[number], min(end, self._starts[number + 1])
            file, span = self._files[number][which], [(at - origin) * dtype.itemsize for at in (start, stop)]
            try:
                found += file.read(*span)
            except DamageError as error:
                self._repair(number, error)
                found += file.read(*span)
            start = stop
        return np.frombuffer(found, dtype)
