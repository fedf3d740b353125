"""The token stream on disk: raw little-endian ids in shards, listed by a manifest."""

import bisect
import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from freetf.data.cache_folder import FORMAT_VERSION, has_size, read_json
from freetf.errors import UserError

MANIFEST = "manifest.json"


def shard_path(folder: Path, number: int, kind: str) -> Path:
    """`kind` is "tokens", or "prompt" for the flags that go with them."""
    return folder / f"{number:06d}.{kind}"


def intact_shards(folder: Path, manifest: dict[str, Any]) -> list[dict[str, int]]:
    """The manifest's shards, up to the first that is missing or has the wrong size."""
    widths = {"tokens": np.dtype(manifest["dtype"]).itemsize} | ({"prompt": 1} if manifest["pairs"] else {})
    for number, shard in enumerate(manifest["shards"]):
        if not all(has_size(shard_path(folder, number, k), shard["tokens"] * w) for k, w in widths.items()):
            return manifest["shards"][:number]
    return manifest["shards"]


def is_complete(folder: Path) -> bool:
    manifest = read_json(folder / MANIFEST)
    return bool(manifest and manifest["complete"] and intact_shards(folder, manifest) == manifest["shards"])


@functools.lru_cache(maxsize=128)  # Each map holds a file descriptor.
def mapped(path: Path, dtype: str) -> np.ndarray:
    return np.memmap(path, dtype=dtype, mode="r").view(np.ndarray)


class TokenStream:
    """A marker, then each document followed by a marker. Pickles as a few numbers and a path."""

    def __init__(self, folder: Path) -> None:
        manifest = read_json(folder / MANIFEST)
        if not manifest or manifest.get("format_version") != FORMAT_VERSION or not is_complete(folder):
            raise UserError(f"{folder} holds no complete shards of format {FORMAT_VERSION}. Delete it.")
        mapped.cache_clear()  # A shard may have been rebuilt since it was mapped.
        self.folder = folder
        self.pairs: bool = manifest["pairs"]
        self.eos_id: int = manifest["eos_id"]
        self._dtype: str = manifest["dtype"]
        self._starts = [0, *itertools.accumulate(shard["tokens"] for shard in manifest["shards"])]

    def __len__(self) -> int:
        return self._starts[-1]

    def ids(self, start: int, end: int) -> np.ndarray:
        """(end - start,) token ids."""
        return self._read("tokens", self._dtype, start, end)

    def is_prompt(self, start: int, end: int) -> np.ndarray:
        """(end - start,) bool."""
        return self._read("prompt", "?", start, end) if self.pairs else np.zeros(end - start, dtype=bool)

    def _read(self, kind: str, dtype: str, start: int, end: int) -> np.ndarray:
        parts = []
        while start < end:
            number = bisect.bisect_right(self._starts, start) - 1
            origin = self._starts[number]
            stop = min(end, self._starts[number + 1])
            parts.append(mapped(shard_path(self.folder, number, kind), dtype)[start - origin : stop - origin])
            start = stop
        return np.concatenate(parts)
