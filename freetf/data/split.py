"""Which documents of a source are held out. The choice depends on the documents alone."""

import bisect
import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from freetf.data.cache import cached_note, digest
from freetf.data.documents import INDEX, TextStore
from freetf.errors import UserError

# A document has a chain of 64-bit keys, from the widest to the narrowest: its first prompt, each longer
# prompt, its whole content, and its stored bytes. Its group is the first of them that is not common.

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


DEFAULT_FRACTION = 0.05
DEFAULT_MAX_BYTES = 4 << 20
_REVISION = 2  # Raise it when some store comes to be split differently.


class Span(NamedTuple):
    """A document, or its side of a cut, as byte offsets. Its prompt is [start, body)."""

    start: int
    body: int
    end: int


@dataclass(frozen=True)
class Part:
    """One side of the split."""

    store: TextStore
    held_out: list[list[int]]  # sorted [start, end) ranges: whole documents, or a document's tail
    is_validation: bool

    @classmethod
    def all_of(cls, store: TextStore) -> Self:
        """The whole store as validation data."""
        return cls(store, [[0, store.size]], is_validation=True)

    @property
    def digest(self) -> str:
        return digest(self.store.digest, self.held_out, self.is_validation)

    @property
    def size(self) -> int:
        held = sum(end - start for start, end in self.held_out)
        return held if self.is_validation else self.store.size - held

    def ranges(self, offset: int = 0) -> Iterator[tuple[int, int]]:
        """The part's [start, end) byte ranges that end after `offset`."""
        first = bisect.bisect_right(self.held_out, offset, key=lambda held: held[1])
        previous = self.held_out[first - 1][1] if first else 0
        for i in range(first, len(self.held_out)):
            start, end = self.held_out[i]
            if self.is_validation:
                yield start, end
            elif start > max(previous, offset):
                yield previous, start
            previous = end
        if not self.is_validation and self.store.size > max(previous, offset):
            yield previous, self.store.size

    def spans(self, offset: int = 0, until: float = math.inf) -> Iterator[Span]:
        """The part's documents that end after `offset`, and start before `until`."""
        rows = np.empty(0, INDEX)
        for low, high in self.ranges(offset):
            at, stop = max(low, offset), min(high, until)
            if at >= until:
                return
            while at < stop:
                # Looked up, so that a small part of a large store takes little of its index.
                if not len(rows) or rows["end"][-1] <= at:
                    rows = next(self.store.text.index(at))
                within = slice(rows["end"].searchsorted(at, "right"), rows["start"].searchsorted(stop))
                for start, body, at, _ in rows[within].tolist():
                    yield Span(max(start, low), max(body, low), min(at, high))

    def opening(self) -> str:
        """The first prompt, or the first words of the first document."""
        stored, span = self.store.text, next(self.spans())
        pair = span.body > span.start
        start = max(span.start, span.body - 256)
        text = stored.read(start, span.body if pair else min(span.end, start + 256)).decode(errors="ignore")
        if start > next(stored.index(start))["start"][0] and not stored.read(start - 1, start).isspace():
            text = re.sub(r"^\S*\s+(?=\S)", "", text)  # the cut fell inside a word
        if pair:
            return text
        return text.strip()[:32].rsplit(maxsplit=1)[0] if text.strip() else text[:1]


def load_split(store: TextStore, fraction: float | None, root: Path, by_prompt: bool) -> tuple[Part, Part]:
    """The training part and the validation part; neither is empty."""
    by_prompt = by_prompt and has_prompts(store)
    key = digest(_REVISION, store.digest, fraction, "by prompt" if by_prompt else store.whole)
    held_out = cached_note(root / "splits" / f"{key}.json", lambda: _choose(store, fraction, by_prompt))
    return Part(store, held_out, False), Part(store, held_out, True)


def _choose(store: TextStore, fraction: float | None, by_prompt: bool) -> list[list[int]]:
    """Groups of documents in the order of their hashes, while they fit the budget; failing that, a tail.

    A group is a document with its copies, or `by_prompt` all examples of one prompt.
    """
    store.text.require()
    if fraction is None:
        budget = min(DEFAULT_FRACTION * store.size, DEFAULT_MAX_BYTES)
    else:
        budget = fraction * store.size
    rows = _grouped_rows(store) if by_prompt else _lowest_rows(store, budget)
    hashes, group = np.unique(rows["hash"], return_inverse=True)
    sizes = np.bincount(group, rows["end"] - rows["start"], len(hashes))

    chosen, held = np.zeros(len(hashes), dtype=bool), 0.0
    for i, size in enumerate(sizes.tolist()):
        if held + size <= budget:
            chosen[i] = True
            held += size
    if held < budget / 2 and not chosen.all():
        smallest = int(np.where(chosen, np.inf, sizes).argmin())
        total = held + sizes[smallest]
        affordable = total <= store.size / 2 and total <= max(4 * budget, DEFAULT_MAX_BYTES)
        if affordable or (store.whole and not held and total < store.size):
            chosen[smallest], held = True, total
    ranges = [[start, end] for start, _, end, _ in rows[chosen[group]].tolist()]
    if held < budget / 2 and not store.whole:
        ranges = sorted(ranges + _tail(store, ranges, budget - held))
    if not 0 < sum(end - start for start, end in ranges) < store.size:
        raise UserError(
            f"The data ({store.documents:,} documents, {store.size:,} bytes) is too small to hold out "
            "a part for validation. Add more, and different, documents."
        )
    return ranges


def _grouped_rows(store: TextStore) -> np.ndarray:
    """The index, with each example's group for its hash."""
    common, blocks = common_keys(store), list(store.text.index())
    for rows in blocks:
        rows["hash"] = np.array([group_key(chain, common) for chain in key_chains(store, rows)], np.uint64)
    return np.concatenate(blocks)


def _lowest_rows(store: TextStore, budget: float) -> np.ndarray:
    """The index rows whose hashes are low enough to be chosen, so that memory follows the held-out part."""
    share = 2 * budget / store.size + 1024 / store.documents
    threshold = np.uint64(min(int(share * 2**64), 2**64 - 1))
    return np.concatenate([block[block["hash"] <= threshold] for block in store.text.index()])


def _tail(store: TextStore, taken: list[list[int]], size: float) -> list[list[int]]:
    """`size` bytes from the ends of the longest document left and its copies, cut between characters."""
    starts = [start for start, _ in taken]
    start = end = name = 0
    for block in store.text.index():
        lengths = np.where(np.isin(block["start"], starts), 0, block["end"] - block["start"])
        if lengths.max() >= max(1, end - start):
            start, _, end, name = block[len(block) - 1 - lengths[::-1].argmax()].tolist()
    ends = [
        at for block in store.text.index() for at in block["end"][block["hash"] == np.uint64(name)].tolist()
    ]
    cut = max(start, end - max(1, round(size / max(1, len(ends)))))
    while cut > start and store.text.read(cut, cut + 1)[0] & 0xC0 == 0x80:
        cut -= 1
    return [[at - (end - cut), at] for at in ends]
