"""Hugging Face datasets, from the hub or a disk, a file at a time."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from freetf.data.config import SourceConfig
from freetf.data.readers.arrow import read_table
from freetf.data.readers.records import Record, Section, read_mappings
from freetf.errors import UserError
from freetf.hub import (
    OutageError,
    dataset_commit,
    datasets_offline,
    has_commits,
    raise_if_outage,
    retry_on_outage,
)

patiently = retry_on_outage


def looks_like_glob(path: str) -> bool:
    return any(char in str(Path(path).expanduser().resolve()) for char in "[*?")


def pin_revision(config: SourceConfig) -> str:
    """The commit at which to read a dataset of the hub."""

    def ask() -> str:
        with _explained(config, commit=None):
            return dataset_commit(str(config.hub_name), config.hub_revision)

    return retry_on_outage(ask)


@contextmanager
def dataset_sections(config: SourceConfig, signature: object) -> Iterator[list[Section]]:
    """One for each of the dataset's files. The revision of a dataset on the hub must have been pinned."""
    commit = config.hub_revision if has_commits(config.hub_name) else None

    def open_whole() -> tuple[Any, int, list[str]]:
        with _explained(config, commit):
            opened = _open(config, stack)
            if commit:
                # fsspec leaves out a folder that it fails to list. So list twice, with the hub up in between.
                dataset_commit(_name(config), commit)
                if _open(config, stack)[1:] != opened[1:]:
                    raise OutageError(f"the hub listed the files of {_name(config)} only in part.")
            return opened

    with ExitStack() as stack:
        dataset, count, names = retry_on_outage(open_whole)
        files = _Files(config, commit, dataset, count)
        yield [Section([signature, count, n, names[n : n + 1]], partial(files.read, n)) for n in range(count)]


@dataclass
class _Files:
    config: SourceConfig
    commit: str | None
    dataset: Any
    count: int

    def read(self, number: int) -> Iterator[Record]:
        where, dataset = _name(self.config), self.dataset
        with _explained(self.config, self.commit):
            if self.count > 1:
                where = f"{where} (part {number + 1} of {self.count})"
                dataset = dataset.shard(self.count, number, contiguous=True)
            if dataset.features:
                yield from read_table(
                    where, dataset.features.arrow_schema, dataset.select_columns, self.config
                )
            else:
                yield from read_mappings(where, "row", enumerate(dataset, 1), self.config)


def _name(config: SourceConfig) -> str:
    return str(Path(config.path).expanduser().absolute()) if config.path else str(config.hub_name)


@contextmanager
def _explained(config: SourceConfig, commit: str | None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # datasets passes on the errors of many libraries, with no common base.
        offline = bool(config.hub_name) and datasets_offline()
        if config.hub_name and not offline:
            raise_if_outage(config.hub_name, error, commit)
        reason = " ".join(str(error.__cause__ or error).split())[:300]
        cure = "data.path (for plain files, use data=files)" if config.path else "the network, data.hub_name"
        if offline:
            cure = "HF_HUB_OFFLINE and HF_DATASETS_OFFLINE, which forbid a download, and data.hub_name"
        raise UserError(
            f"Cannot read the dataset {_name(config)}: {reason or type(error).__name__}\n"
            f"Check {cure}, data.hub_config and data.hub_split."
        ) from error


def _open(config: SourceConfig, stack: ExitStack) -> tuple[Any, int, list[str]]:
    """The dataset, the number of its shards, and the names of its files on the hub."""
    import datasets  # It takes seconds to import, and no other source needs it.

    name, split = _name(config), config.hub_split or "train"
    if config.path and any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):
        saved = datasets.load_from_disk(name)
        if isinstance(saved, datasets.DatasetDict):
            if split not in saved:
                raise UserError(f"{name} has no split {split!r}. Set data.hub_split to one of {list(saved)}.")
            saved = saved[split]
        elif config.hub_split not in (None, str(saved.split)):
            raise UserError(f"{name} holds a single split. Leave data.hub_split unset.")
        return saved.with_format(None), max(1, min(len(saved), len(saved.cache_files))), []
    if config.path and looks_like_glob(name):
        # datasets resolves a folder's path and then globs with it, so it gets a plain folder of links.
        plain = Path(stack.enter_context(tempfile.TemporaryDirectory()), "dataset")
        name = str(shutil.copytree(name, plain, copy_function=os.symlink))
    builder = datasets.load_dataset_builder(name, config.hub_config, revision=config.hub_revision)
    if builder.name == "csv":
        builder.config.na_filter = False  # Otherwise pandas reads the texts "NA" and "null" as missing.
    if type(builder).__name__ == "Cache" and has_commits(config.hub_name):
        # After a failed request, datasets takes whatever revision it once downloaded.
        raise OutageError(f"the hub did not deliver {name}.")
    dataset = builder.as_streaming_dataset(split)
    files = (builder.config.data_files or {}).get(split)
    # The shards of joined splits, such as "train+test", need not be in the order of the rows.
    return dataset, dataset.num_shards if files else 1, list(files or ()) * bool(config.hub_name)
