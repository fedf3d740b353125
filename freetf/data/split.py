"""Which documents are held out for validation. The choice depends on the documents alone.

Each source is split by itself. Then all that shares a key with any held-out document is left out of training.
A document has a chain of 64-bit keys, from the widest to the narrowest: its first prompt, each longer
prompt, its whole content, and its stored bytes. Its group is the first of them that is not common.
"""

import bisect
import hashlib
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from freetf.data.cache import cache_root, cached_note, digest
from freetf.data.config import DataConfig, SourceConfig
from freetf.data.documents import INDEX, NOUNS, TextStore, load_store, with_all_splits
from freetf.errors import UserError

DEFAULT_FRACTION = 0.05
DEFAULT_MAX_BYTES = 4 << 20
_REVISION = 2  # Raise it when some store comes to be split differently.
# A prompt that so many of a source's rows have is an instruction, and no question of its own.
_COMMON_ROWS, _COMMON_SHARE = 100, 0.1
_counted: dict[tuple[str, str], set[int]] = {}  # each store's common keys, which take a pass over its text


class Span(NamedTuple):
    """A document, or its side of a cut, as byte offsets. Its prompt is [start, body)."""

    start: int
    body: int
    end: int


@dataclass(frozen=True)
class Part:
    """One side of a split: the `held_out` ranges if `is_validation`, and otherwise all the rest.

    A training part's `held_out` also covers the documents that resemble validation data.
    """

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


class SourceSplit(NamedTuple):
    """A source's two parts. The validation part is of another store if the source names its own."""

    train: Part | None  # None if all of the source is validation data
    validation: Part

    @property
    def store(self) -> TextStore:
        return (self.train or self.validation).store


def split_corpus(config: DataConfig, trained: Collection[int] = ()) -> dict[str, SourceSplit]:
    """Reads and splits each source. A document with a `trained` key is not held out."""
    root, sources = cache_root(config.cache_dir), {}
    for name, source in config.parts().items():
        store = load_store(name, source, root)
        sources[name] = without_trained(name, split_source(name, source, store), trained)
    corpus = list(sources.values())
    held = cache(lambda: _held_out_sizes(corpus))
    return {name: leave_out(name, sides, _overlap(sides, corpus, held)) for name, sides in sources.items()}


def whole_sources(config: DataConfig) -> dict[str, SourceSplit]:
    """Every file of every source as validation data."""
    root = cache_root(config.cache_dir)
    parts = config.parts().items()
    stores = {name: load_store(name, with_all_splits(source), root) for name, source in parts}
    return {name: SourceSplit(None, Part.all_of(store)) for name, store in stores.items()}


def split_source(
    name: str,
    config: SourceConfig,
    store: TextStore,
    by_prompt: bool = True,
    load: Callable[[str, SourceConfig, Path], TextStore] = load_store,
) -> SourceSplit:
    """One source's split, whatever the others hold. `load` reads its `val_path` or `val_split`."""
    if config.val_path or config.val_split:
        return SourceSplit(Part(store, [], False), _own_validation(name, config, store, load))
    by_prompt = by_prompt and has_prompts(store)
    key = digest(
        _REVISION, store.digest, config.val_fraction, "by prompt" if by_prompt else store.indivisible
    )
    held_out = cached_ranges(store, key, lambda: _choose(store, config.val_fraction, by_prompt))
    return SourceSplit(Part(store, held_out, False), Part(store, held_out, True))


def without_trained(name: str, sides: SourceSplit, trained: Collection[int]) -> SourceSplit:
    """The sides, less the held-out documents that have a `trained` key."""
    if not trained:
        return sides

    def untrained() -> list[list[int]]:
        return [[start, end] for start, end, _, keys in _held_out(sides) if keys.isdisjoint(trained)]

    key = digest("untrained", sides.store.digest, sides.validation.digest, sorted(trained))
    validation = replace(sides.validation, held_out=cached_ranges(sides.store, key, untrained))
    if not validation.size:
        raise UserError(
            f"The model was trained on all that would be held out of {name}. "
            "Keep the split that it was trained with, or give new text as data.val_path."
        )
    return SourceSplit(sides.train, validation)


def leave_out(name: str, sides: SourceSplit, ranges: list[list[int]]) -> SourceSplit:
    """The sides, with all but these byte ranges for training."""
    train = Part(sides.store, ranges, is_validation=False)
    if not train.size:
        raise UserError(
            f"All of {name} is in the validation data too, or shares its prompts, so nothing is left to "
            "train on. Give other validation data, or leave out data.val_path and data.val_split."
        )
    return SourceSplit(train, sides.validation)


def cached_ranges(store: TextStore, key: str, find: Callable[[], list[list[int]]]) -> list[list[int]]:
    """Byte ranges of the store, which the cache keeps under `key`."""
    return cached_note(store.origin.root / "splits" / f"{key}.json", store.origin.withheld, find)


def split_fingerprint(config: DataConfig, sources: Mapping[str, SourceSplit]) -> dict[str, str]:
    """Digests of the documents, and of all that decides which of them are held out and trained on."""
    splits = []
    for sides, source in zip(sources.values(), config.parts().values(), strict=True):
        separate = [] if sides.validation.store is sides.store else [sides.validation.store.digest]
        splits.append([sides.validation.held_out, source.max_tokens, *separate])
    return {
        "documents": documents_digest([sides.store for sides in sources.values()]),
        "split": digest(splits),
    }


def documents_digest(stores: Sequence[TextStore]) -> str:
    # Stored fingerprints have a bool for the two oldest kinds.
    return digest([(s.digest, {"text": False, "pair": True}.get(s.kind, s.kind)) for s in stores])


def trained_keys(sources: Mapping[str, SourceSplit], previous: Mapping[str, SourceSplit]) -> set[int]:
    """The keys of the held-out documents of `sources` that a run on the `previous` sources trained on."""
    held = _held_out_sizes(list(sources.values()))
    found: set[int] = set()
    for train, _ in previous.values():
        assert train is not None
        left_out = {end: end - start for start, end in train.held_out}
        for start, end, keys in find_keys(train.store, held):
            found |= {key for key in keys if min(held[key], end - start) > left_out.get(end, 0)}
    return found


def format_keys(keys: set[int]) -> str:
    """The keys as a fingerprint holds them."""
    return " ".join(f"{key:x}" for key in sorted(keys))


def parse_keys(text: str) -> set[int]:
    return {int(key, 16) for key in text.split()}


def _own_validation(
    name: str, config: SourceConfig, store: TextStore, load: Callable[[str, SourceConfig, Path], TextStore]
) -> Part:
    """All of `val_path` or `val_split` as a validation part."""
    own = replace(with_all_splits(config), val_path=None, val_split=None, max_tokens=None)
    if config.val_path is None:
        key, usual = "val_split", "hub_split"
        own = replace(own, hub_split=config.val_split, hub_revision=store.revision or config.hub_revision)
    else:
        key = "val_path"
        usual, hub = "path", dict.fromkeys(("hub_name", "hub_config", "hub_split", "hub_revision"))
        own = replace(own, source="files", path=config.val_path, **hub)
    try:
        held_out = load(f"the validation data of {name}", own, store.origin.root)
    except UserError as error:
        raise UserError(str(error).replace(f"data.{usual}", f"data.{key}")) from error
    if held_out.kind != store.kind:
        raise UserError(
            f"The data of {name} holds {NOUNS[store.kind]}s, and data.{key} holds {NOUNS[held_out.kind]}s. "
            "Give validation data of the same kind."
        )
    return Part.all_of(held_out)


def _choose(store: TextStore, fraction: float | None, by_prompt: bool) -> list[list[int]]:
    """Groups of documents in the order of their hashes, while they fit the budget; failing that, a tail.

    A group is a document with its copies, or `by_prompt` all examples of one prompt.
    """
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
        if affordable or (store.indivisible and not held and total < store.size):
            chosen[smallest], held = True, total
    ranges = [[start, end] for start, _, end, _ in rows[chosen[group]].tolist()]
    if held < budget / 2 and not store.indivisible:
        ranges = sorted(ranges + _tail(store, ranges, budget - held))
    if not 0 < sum(end - start for start, end in ranges) < store.size:
        raise UserError(
            f"The data ({store.documents:,} documents, {store.size:,} bytes) is too small to hold out "
            "a part for validation. Add more, and different, documents."
        )
    return ranges


def _grouped_rows(store: TextStore) -> np.ndarray:
    """The index, with each example's group for its hash."""
    common, blocks = _common_keys(store), list(store.text.index())
    for rows in blocks:
        rows["hash"] = np.array([_group_key(chain, common) for chain in _key_chains(store, rows)], np.uint64)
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


def _overlap(
    sides: SourceSplit, corpus: Sequence[SourceSplit], held: Callable[[], dict[int, int]]
) -> list[list[int]]:
    """The byte ranges of a source that share a key with anything that the corpus holds out."""
    store = sides.store
    if len(corpus) == 1 and sides.validation.store is store and not has_prompts(store):
        return sides.validation.held_out

    def ranges() -> list[list[int]]:
        found = find_keys(store, sizes := held())
        return [[max(start, end - max(sizes[key] for key in keys)), end] for start, end, keys in found]

    key = digest("left out", store.digest, [(one.store.digest, one.validation.digest) for one in corpus])
    return cached_ranges(store, key, ranges)


class _HeldOut(NamedTuple):
    """A held-out document, or its tail, with the keys that no training text may have."""

    start: int
    end: int
    whole: bool
    keys: set[int]


def _held_out_sizes(corpus: Sequence[SourceSplit]) -> dict[int, int]:
    """For each held-out key, how many bytes at the end of a document with that key are held out."""
    sizes: dict[int, int] = {}
    for sides in corpus:
        for start, end, whole, keys in _held_out(sides):
            for key in keys:
                sizes[key] = max(sizes.get(key, 0), 1 << 62 if whole else end - start)
    return sizes


def _held_out(sides: SourceSplit) -> Iterator[_HeldOut]:
    store, (starts, ends) = sides.validation.store, np.array(sides.validation.held_out).T
    common = _common_keys(sides.store)
    for rows in store.text.index():
        # A range ends with a document, so only the first that reaches a document's end may hold it.
        begins = np.append(starts, store.size)[np.searchsorted(ends, rows["end"])]
        rows, begins = rows[begins < rows["end"]], begins[begins < rows["end"]].tolist()
        for (start, _, end, _), begin, chain in zip(
            rows.tolist(), begins, _key_chains(store, rows), strict=True
        ):
            yield _HeldOut(max(start, begin), end, begin <= start, {_group_key(chain, common), *chain[-2:]})


def _key_chains(store: TextStore, rows: np.ndarray) -> list[list[int]]:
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
    """Whether the documents have parts that are not scored."""
    return store.kind not in ("text", "ids")


def _common_keys(store: TextStore) -> set[int]:
    """The keys that more than half of the rows have, or more than a tenth of a large source's."""
    if not has_prompts(store):
        return set()
    if (name := (store.digest, store.kind)) not in _counted:
        blocks = [
            np.array([key for chain in _key_chains(store, rows) for key in set(chain)], np.uint64)
            for rows in store.text.index()
        ]
        keys, counts = np.unique(np.concatenate(blocks), return_counts=True)
        limit = min(store.documents / 2, max(_COMMON_ROWS, _COMMON_SHARE * store.documents))
        _counted[name] = set(keys[counts > limit].tolist())
    return _counted[name]


def _group_key(chain: list[int], common: Collection[int]) -> int:
    """The key that the document shares with all that must stay on its side."""
    *prompts, content = chain[:-1] or chain
    return next((key for key in prompts if key not in common), content)


def find_keys(store: TextStore, keys: Collection[int]) -> Iterator[tuple[int, int, set[int]]]:
    """The start, the end and the matching keys of each document that has any of `keys`."""
    wanted = np.fromiter(keys, np.uint64, len(keys))
    for rows in store.text.index():
        if not has_prompts(store):  # so that a large corpus takes no step in Python for each document
            rows = rows[np.isin(rows["hash"], wanted)]
        for (start, _, end, _), chain in zip(rows.tolist(), _key_chains(store, rows), strict=True):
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
