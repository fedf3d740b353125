"""The documents of a run that has begun, perhaps under an earlier version's readers."""

import itertools
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from freetf.data.cache import cache_root, digest
from freetf.data.config import DataConfig, SourceConfig
from freetf.data.documents import NOUNS, TextStore, cached_store, earlier_store, load_store, with_all_splits
from freetf.data.permissions import as_private_as
from freetf.data.readers import changes_in_reading
from freetf.data.readers.fields import GuessError
from freetf.errors import UserError

log = logging.getLogger(__name__)

RULES_VERSION = "3"  # in a new run's fingerprint: the version of the rules that split, mark and mask its data
_VERSION_2_READERS = 4  # their revision
_PROBE_TOKENS = 1 << 14
_NEW_RUN = "choose another run_dir; init_from starts a new run from this one's weights."


def documents_digest(stores: Iterable[TextStore]) -> str:
    # The two oldest kinds are a bool, as in released runs.
    return digest([(s.digest, {"text": False, "pair": True}.get(s.kind, s.kind)) for s in stores])


def began_earlier(begun: Mapping[str, str] | None) -> bool:
    """Whether the fingerprint is of a run of version 2 or earlier, which keeps that version's rules."""
    return begun is not None and "documents" in begun and "rules" not in begun


def has_documents(config: DataConfig, begun: Mapping[str, str]) -> bool:
    """Whether these are the documents that a fingerprint stands for, wherever their files now lie."""
    with as_private_as(config):
        stores = stores_of_run(config.parts(), cache_root(config.cache_dir), begun, required=False)
    return documents_digest(stores.values()) == begun["documents"]


def validation_store_of_run(name: str, config: SourceConfig, root: Path) -> TextStore:
    """The validation files of an earlier run, as it read them if the cache still has that."""
    return cached_store(name, config, root, _VERSION_2_READERS) or load_store(name, config, root)


def stores_of_run(
    configs: Mapping[str, SourceConfig], root: Path, begun: Mapping[str, str] | None, required: bool
) -> dict[str, TextStore]:
    """The stores that an earlier run with the fingerprint `begun` read, or else today's.

    If its documents are `required`, and a change in the readers may be why they are gone, that is an error.
    """
    if not (begun and began_earlier(begun)):
        return {name: load_store(name, config, root) for name, config in configs.items()}
    configs = {name: with_all_splits(config) for name, config in configs.items()}
    documents = begun["documents"]
    cached = [cached_store(name, config, root, _VERSION_2_READERS) for name, config in configs.items()]
    if all(cached) and documents_digest(filter(None, cached)) == documents:
        return dict(zip(configs, filter(None, cached), strict=True))
    choices, changes = [], []
    for name, config in configs.items():
        stores, change = _readings(name, config, root)
        choices.append(stores)
        changes += changes_in_reading(config, root) + ([change] if change else [])
    told = " ".join(dict.fromkeys(changes))
    for found in itertools.product(*choices):
        if documents_digest(found) == documents:
            if told and any(_is_earlier(*pair) for pair in zip(found, configs.values(), strict=True)):
                log.warning(
                    f"this run began on text that an earlier version of freetf misread, and goes on with "
                    f"that text from the cache. {told} To read the files rightly, {_NEW_RUN}"
                )
            return dict(zip(configs, found, strict=True))
    if told and required:
        raise UserError(
            f"The data does not give the documents that this run began with. If it is unchanged, the cause "
            f"is that freetf now reads it differently, and {root} no longer holds the earlier text. {told} "
            f"Restore that cache, or {_NEW_RUN}"
        )
    return {name: load_store(name, config, root) for name, config in configs.items()}


def _is_earlier(store: TextStore, config: SourceConfig) -> bool:
    return store.fields is None and config.source != "stdlib"


def _readings(name: str, config: SourceConfig, root: Path) -> tuple[list[TextStore], str | None]:
    """The source's stores, today's first, and why today's may not be what earlier readers gave."""
    cached = [store] if (store := earlier_store(name, config, root)) else []
    # A hub dataset is fetched once, so only its first rows are looked at again.
    probing = bool(cached and config.hub_name and not cached_store(name, config, root))
    try:
        store = load_store(name, replace(config, max_tokens=_PROBE_TOKENS) if probing else config, root, True)
    except GuessError as error:
        return cached, f"A field is no longer taken for the text while other text goes unread: {error}"
    except UserError as error:
        if changes_in_reading(config, root):
            return cached, str(error)
        if not cached:
            raise
        log.warning(f"the text of {name} that an earlier version cached could not be checked: {error}")
        return cached, None
    stores = cached if probing else [store, *(old for old in cached if old.digest != store.digest)]
    if store.kind != ("pair" if config.pairs else "text"):
        return (
            stores,
            f"Earlier versions took a field of {NOUNS[store.kind]}s for text, or missed their flags.",
        )
    if store.fields and store.fields.implied:
        return stores, f"The field {store.fields.implied!r} was left out, and is now part of the prompt."
    return stores, None
