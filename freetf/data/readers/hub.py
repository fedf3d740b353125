"""Hugging Face datasets, streamed: from the hub, a local repository or a `save_to_disk` folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from freetf.data.config import SourceConfig
from freetf.data.readers.documents import Record
from freetf.data.readers.fields import choose_fields, read_mappings
from freetf.errors import UserError


def read_dataset(config: SourceConfig) -> Iterator[Record]:
    name = str(Path(config.path).expanduser().absolute()) if config.path else str(config.hub_name)
    try:
        dataset = _open(name, config)
        if dataset.features:
            # Other columns may be large, or need a decoder that is not installed.
            features = dataset.features
            textual = [key for key in features if "string" in str(getattr(features[key], "dtype", ""))]
            dataset = dataset.select_columns(choose_fields(name, list(features), textual, config))
        yield from read_mappings(name, "row", enumerate(dataset, 1), config)
    except UserError:
        raise
    except Exception as error:  # datasets passes on the errors of many libraries, with no common base.
        reason = " ".join(str(error.__cause__ or error).split())[:300]
        cure = "data.path (for plain files, use data=files)" if config.path else "the network, data.hub_name"
        raise UserError(
            f"Cannot read the dataset {name}: {reason or type(error).__name__}\n"
            f"Check {cure}, data.hub_config and data.hub_split."
        ) from error


def _open(name: str, config: SourceConfig) -> Any:
    import datasets  # It takes seconds to import, and no other source needs it.

    split = config.hub_split or "train"
    if config.path and any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):
        saved = datasets.load_from_disk(name)
        if isinstance(saved, datasets.DatasetDict):
            if split not in saved:
                raise UserError(f"{name} has no split {split!r}. Set data.hub_split to one of {list(saved)}.")
            saved = saved[split]
        elif config.hub_split not in (None, str(saved.split)):
            raise UserError(f"{name} holds a single split. Leave data.hub_split unset.")
        return saved.with_format(None)
    builder = datasets.load_dataset_builder(name, config.hub_config, revision=config.hub_revision)
    if builder.name == "csv":
        builder.config.na_filter = False  # Otherwise pandas reads the texts "NA" and "null" as missing.
    return builder.as_streaming_dataset(split)
