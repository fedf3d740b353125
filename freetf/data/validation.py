"""Validation data that has a source of its own."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from freetf.data.cache_folder import cached_note, digest
from freetf.data.config import SourceConfig
from freetf.data.reading import NOUNS
from freetf.data.split import Part
from freetf.data.store import TextStore, load_store, source_keys
from freetf.errors import UserError


def load_validation(name: str, config: SourceConfig, store: TextStore, root: Path) -> tuple[Part, Part]:
    """The training part of `store`, and all of `val_path` or `val_split`. No document is in both."""
    own = replace(source_keys(config), val_path=None, val_split=None, max_tokens=None)
    if config.val_path is None:
        key, usual = "val_split", "hub_split"
        own = replace(own, hub_split=config.val_split, hub_revision=store.revision or config.hub_revision)
    else:
        key = "val_path"
        usual, hub = "path", dict.fromkeys(("hub_name", "hub_config", "hub_split", "hub_revision"))
        own = replace(own, source="files", path=config.val_path, **hub)
    try:
        held_out = load_store(f"the validation data of {name}", own, root)
    except UserError as error:
        raise UserError(str(error).replace(f"data.{usual}", f"data.{key}")) from error
    if held_out.kind != store.kind:
        raise UserError(
            f"The data of {name} holds {NOUNS[store.kind]}s, and data.{key} holds {NOUNS[held_out.kind]}s. "
            "Give validation data of the same kind."
        )
    path = root / "splits" / f"{digest('copies', store.digest, held_out.digest)}.json"
    train = Part(store, cached_note(path, lambda: _copies(store, held_out)), is_validation=False)
    if not train.size:
        raise UserError(
            f"Every document of {name} is in data.{key} too, so nothing is left to train on. Give other "
            "validation data, or leave the key out to hold out a part of this."
        )
    return train, Part(held_out, [[0, held_out.size]], is_validation=True)


def _copies(store: TextStore, held_out: TextStore) -> list[list[int]]:
    """The byte ranges of the documents that `held_out` has too."""
    store.text.require()
    hashes = np.unique(np.concatenate([block["hash"] for block in held_out.text.index()]))
    ranges = []
    for block in store.text.index():
        nearest = hashes[np.searchsorted(hashes, block["hash"]) % len(hashes)]
        ranges += [[start, end] for start, _, end, _ in block[nearest == block["hash"]].tolist()]
    return ranges
