"""Keys by which documents count as the same for a split: their content, and the prompt of an example.

A document has a chain of 64-bit keys, from the widest to the narrowest: its first prompt, each longer
prompt, its whole content, and its stored bytes. Its group is the first of them that is not common.
"""

import hashlib
import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from freetf.data.store import TextStore

# A prompt that so many of a source's rows have is an instruction, and no question of its own.
_COMMON_ROWS, _COMMON_SHARE = 100, 0.1


def key_chains(store: TextStore, rows: np.ndarray) -> list[list[int]]:
    """The chain of each of these index rows."""
    if not has_prompts(store):
        return [[key] for key in rows["hash"].tolist()]
    chains = []
    with store.text.open() as file:
        for start, body, end, stored_key in rows.tolist():
            file.seek(start)
            chains.append([*_example_keys(store.kind, file.read(end - start), body - start), stored_key])
    return chains


def has_prompts(store: TextStore) -> bool:
    return store.kind not in ("text", "ids")


def common_keys(store: TextStore) -> set[int]:
    """The keys that more than half of the rows have, or more than a tenth of a large source's."""
    if not has_prompts(store):
        return set()
    blocks = (
        np.array([key for chain in key_chains(store, rows) for key in set(chain)], np.uint64)
        for rows in store.text.index()
    )
    keys, counts = np.unique(np.concatenate(list(blocks)), return_counts=True)
    limit = min(store.documents / 2, max(_COMMON_ROWS, _COMMON_SHARE * store.documents))
    return set(keys[counts > limit].tolist())


def group_key(chain: list[int], common: Collection[int]) -> int:
    """The key that the document shares with all that must stay on its side."""
    *prompts, content = chain[:-1] or chain
    return next((key for key in prompts if key not in common), content)


def find_keys(store: TextStore, keys: Collection[int]) -> Iterator[tuple[int, int, set[int]]]:
    """The start, the end and the matching keys of each document that has any of `keys`."""
    store.text.require()
    wanted = np.fromiter(keys, np.uint64, len(keys))
    for rows in store.text.index():
        if not has_prompts(store):  # so that a large corpus takes no step in Python for each document
            rows = rows[np.isin(rows["hash"], wanted)]
        for (start, _, end, _), chain in zip(rows.tolist(), key_chains(store, rows), strict=True):
            if found := {key for key in chain if key in keys}:
                yield start, end, found


def _example_keys(kind: str, stored: bytes, prompt_bytes: int) -> list[int]:
    if kind == "pair":
        texts = {"user": stored[:prompt_bytes], "assistant": stored[prompt_bytes:]}
        return _turn_keys([{"role": role, "content": text.decode()} for role, text in texts.items() if text])
    example = json.loads(stored)
    if kind == "chat":
        return _turn_keys(example["messages"])
    # Scoring goes on at every other edge. A start marker alone is no prompt.
    cuts = [edge for edge in example["edges"][::2] if edge > 1]
    return [_key(hashlib.sha256(np.array(example["ids"][:cut], "<i8").tobytes())) for cut in [*cuts, None]]


def _turn_keys(turns: list[dict[str, Any]]) -> list[int]:
    """Keys of what the turns say. Ids, flags, letter case, spacing and the layout of the row play no part."""
    keys: list[int] = []
    everything, spoken = hashlib.sha256(), hashlib.sha256()
    asked = False
    for turn in turns:
        if turn["role"] == "assistant" and asked:
            keys += [_key(everything)] if keys else [_key(spoken), _key(everything)]
        calls = [
            call.get("function", call) for call in turn.get("tool_calls") or () if isinstance(call, dict)
        ]
        said = " ".join(str(turn.get("content") or "").casefold().split())
        line = f"{turn['role']}\0{said}\0{calls or ''}\0".encode()
        everything.update(line)
        if turn["role"] not in ("system", "developer"):  # One question is one prompt under any system turn.
            spoken.update(line)
            asked = True
    return [*keys, _key(everything)]


def _key(state: "hashlib._Hash") -> int:
    return int.from_bytes(state.digest()[:8], "little")
