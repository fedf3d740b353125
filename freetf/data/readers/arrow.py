"""Arrow tables, a few rows at a time: Parquet files, and Hugging Face datasets from the hub or a disk."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from freetf.data.config import SourceConfig
from freetf.data.readers.records import (
    PREVIEW_ROWS,
    Record,
    choose_fields,
    read_mappings,
    refuse_labels,
    to_record,
)
from freetf.data.readers.text import open_bytes
from freetf.errors import UserError

_ROWS_AT_ONCE = 256


def read_parquet(path: Path, config: SourceConfig) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with _seekable(path) as file:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            schema = table.schema_arrow
            strings = pa.string(), pa.large_string(), pa.string_view()
            textual = [
                field.name
                for field in schema
                if (field.type.value_type if pa.types.is_dictionary(field.type) else field.type) in strings
            ]
            fields = choose_fields(str(path), schema.names, textual, config)
            if textual == fields and any(pa.types.is_nested(field.type) for field in schema):
                first = itertools.islice(table.iter_batches(PREVIEW_ROWS, use_threads=False), 1)
                refuse_labels(str(path), fields, (row for part in first for row in part.to_pylist()), config)
            number, place = 0, f"{path}, row"
            for batch in table.iter_batches(_ROWS_AT_ONCE, columns=fields, use_threads=False):
                for values in zip(*(batch[field].to_pylist() for field in fields), strict=True):
                    number += 1
                    yield to_record(place, number, fields, list(values))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"{path} is cut off or is not Parquet ({error}). Copy or download it again."
        ) from error


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        # Some writers add .gz to a Parquet file's name for the compression inside it.
        if path.suffix.lower() == ".parquet" or file.read(4) == b"PAR1":
            yield file
            return
    with tempfile.TemporaryFile() as copy:
        with open_bytes(path) as packed:
            shutil.copyfileobj(packed, copy)
        yield copy


def read_dataset(config: SourceConfig) -> Iterator[Record]:
    name = str(Path(config.path).expanduser().absolute()) if config.path else str(config.hub_name)
    try:
        dataset = _open_dataset(name, config)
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


def _open_dataset(name: str, config: SourceConfig) -> Any:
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
