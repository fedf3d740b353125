"""The two sides of every source of a corpus, such that no source trains on what another holds out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from freetf.data.cache import cache_root, cached_note, digest
from freetf.data.config import DataConfig, SourceConfig
from freetf.data.documents import NOUNS, TextStore, load_store, with_all_splits
from freetf.data.split import Part, common_keys, find_keys, group_key, has_prompts, key_chains, load_split
from freetf.errors import UserError
from freetf.legacy.data import began_earlier, documents_digest, stores_of_run, validation_store_of_run


class Sides(NamedTuple):
    """A source's split. The validation part is of another store if the source names its own."""

    train: Part | None
    validation: Part

    @property
    def store(self) -> TextStore:
        return (self.train or self.validation).store


class _HeldOut(NamedTuple):
    """A held-out document, or its tail, with the keys that no training text may have."""

    start: int
    end: int
    whole: bool
    keys: set[int]


def whole_sources(config: DataConfig) -> dict[str, Sides]:
    """Every file of every source as validation data."""
    root = cache_root(config.cache_dir)
    parts = config.parts().items()
    stores = {name: load_store(name, with_all_splits(source), root) for name, source in parts}
    return {name: Sides(None, Part.all_of(store)) for name, store in stores.items()}


def split_sources(
    config: DataConfig, begun: Mapping[str, str] | None = None, required: bool = True
) -> dict[str, Sides]:
    """Each source's sides, as the run with the fingerprint `begun` has them, or else as a new run does.

    If that run's documents are `required`, and today's readers no longer give them, that is an error.
    """
    root, configs, earlier = cache_root(config.cache_dir), config.parts(), began_earlier(begun)
    trained = parse_keys((begun or {}).get("trained", ""))
    sources = {}
    for name, store in stores_of_run(configs, root, begun, required).items():
        source = configs[name]
        if source.val_path or source.val_split:
            sides = Sides(Part(store, [], False), _own_validation(name, source, store, root, earlier))
        else:
            sides = Sides(*load_split(store, source.val_fraction, root, by_prompt=not earlier))
        sources[name] = _without_trained(name, sides, trained, root) if trained else sides
    corpus = list(sources.values())
    held = cache(lambda: _held_out_sizes(corpus))
    for name, sides in sources.items():
        left_out = _copies(sides, root) if earlier else _left_out(sides, corpus, held, root)
        train = Part(sides.store, left_out, is_validation=False)
        if not train.size:
            raise UserError(
                f"All of {name} is in the validation data too, or shares its prompts, so nothing is left to "
                "train on. Give other validation data, or leave out data.val_path and data.val_split."
            )
        sources[name] = Sides(train, sides.validation)
    return sources


def trained_keys(sources: Mapping[str, Sides], earlier: Mapping[str, Sides]) -> set[int]:
    """The keys of the held-out documents of `sources` that a run on the `earlier` sources trained on."""
    held = _held_out_sizes(list(sources.values()))
    found: set[int] = set()
    for train, _ in earlier.values():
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


def split_fingerprint(config: DataConfig, sources: Mapping[str, Sides]) -> dict[str, str]:
    """Digests of the documents, and of all that decides which of them are held out and trained on."""
    splits = []
    for sides, source in zip(sources.values(), config.parts().values(), strict=True):
        separate = [] if sides.validation.store is sides.store else [sides.validation.store.digest]
        splits.append([sides.validation.held_out, source.max_tokens, *separate])
    return {"documents": documents_digest(sides.store for sides in sources.values()), "split": digest(splits)}


def _own_validation(name: str, config: SourceConfig, store: TextStore, root: Path, earlier: bool) -> Part:
    """All of `val_path` or `val_split`."""
    own = replace(with_all_splits(config), val_path=None, val_split=None, max_tokens=None)
    if config.val_path is None:
        key, usual = "val_split", "hub_split"
        own = replace(own, hub_split=config.val_split, hub_revision=store.revision or config.hub_revision)
    else:
        key = "val_path"
        usual, hub = "path", dict.fromkeys(("hub_name", "hub_config", "hub_split", "hub_revision"))
        own = replace(own, source="files", path=config.val_path, **hub)
    try:
        held_out = (validation_store_of_run if earlier else load_store)(
            f"the validation data of {name}", own, root
        )
    except UserError as error:
        raise UserError(str(error).replace(f"data.{usual}", f"data.{key}")) from error
    if held_out.kind != store.kind:
        raise UserError(
            f"The data of {name} holds {NOUNS[store.kind]}s, and data.{key} holds {NOUNS[held_out.kind]}s. "
            "Give validation data of the same kind."
        )
    return Part.all_of(held_out)


def _without_trained(name: str, sides: Sides, trained: set[int], root: Path) -> Sides:
    """The sides, less the held-out documents that have a `trained` key."""

    def untrained() -> list[list[int]]:
        return [[start, end] for start, end, _, keys in _held_out(sides) if not keys & trained]

    key = digest("untrained", sides.store.digest, sides.validation.digest, sorted(trained))
    validation = replace(sides.validation, held_out=cached_note(root / "splits" / f"{key}.json", untrained))
    if not validation.size:
        raise UserError(
            f"The model was trained on all that would be held out of {name}. "
            "Keep the split that it was trained with, or give new text as data.val_path."
        )
    return Sides(sides.train, validation)


def _left_out(
    sides: Sides, corpus: Sequence[Sides], held: Callable[[], dict[int, int]], root: Path
) -> list[list[int]]:
    """The byte ranges of a source that share a key with anything that the corpus holds out."""
    store = sides.store
    if len(corpus) == 1 and sides.validation.store is store and not has_prompts(store):
        return sides.validation.held_out

    def ranges() -> list[list[int]]:
        found = find_keys(store, sizes := held())
        return [[max(start, end - max(sizes[key] for key in keys)), end] for start, end, keys in found]

    key = digest("left out", store.digest, [(one.store.digest, one.validation.digest) for one in corpus])
    return cached_note(root / "splits" / f"{key}.json", ranges)


def _copies(sides: Sides, root: Path) -> list[list[int]]:
    """As `_left_out`, for a run of version 2 or earlier: only a source's own exact copies."""
    store, other = sides.store, sides.validation.store
    if other is store:
        return sides.validation.held_out

    def ranges() -> list[list[int]]:
        keys = {key for rows in other.text.index() for key in rows["hash"].tolist()}
        return [[start, end] for start, end, _ in find_keys(store, keys)]

    return cached_note(root / "splits" / f"{digest('copies', store.digest, other.digest)}.json", ranges)


def _held_out_sizes(corpus: Sequence[Sides]) -> dict[int, int]:
    """For each held-out key, how many bytes at the end of a document with that key are held out."""
    sizes: dict[int, int] = {}
    for sides in corpus:
        for start, end, whole, keys in _held_out(sides):
            for key in keys:
                sizes[key] = max(sizes.get(key, 0), 1 << 62 if whole else end - start)
    return sizes


def _held_out(sides: Sides) -> Iterator[_HeldOut]:
    store, (starts, ends) = sides.validation.store, np.array(sides.validation.held_out).T
    for text in (store.text, sides.store.text):
        text.require()
    common = common_keys(sides.store)
    for rows in store.text.index():
        # A range ends with a document, so only the first that reaches a document's end may hold it.
        begins = np.append(starts, store.size)[np.searchsorted(ends, rows["end"])]
        rows, begins = rows[begins < rows["end"]], begins[begins < rows["end"]].tolist()
        for (start, _, end, _), begin, chain in zip(
            rows.tolist(), begins, key_chains(store, rows), strict=True
        ):
            yield _HeldOut(max(start, begin), end, begin <= start, {group_key(chain, common), *chain[-2:]})
