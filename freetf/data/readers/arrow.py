"""Arrow tables, a few rows at a time: Parquet files, and Hugging Face datasets from the hub or a disk."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from freetf.data.config import SourceConfig
from freetf.data.readers.fields import Fields, choose_fields
from freetf.data.readers.records import Record, read_mappings, read_rows
from freetf.data.readers.text import open_bytes
from freetf.errors import UserError

_ROWS_AT_ONCE = 256
# In the name of a column's type. Pictures and sounds have a path beside their bytes, and need a decoder.
_STRINGS, _BYTES = re.compile(r"string|arrow\.json"), re.compile(r": \w*binary")


def read_parquet(path: Path, config: SourceConfig) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with _seekable(path) as file:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            fields, columns = _choose(str(path), table.schema_arrow, config)
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from read_rows(fields, "row", enumerate(rows, 1))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"{path} is cut off or is not Parquet ({error}). Copy or download it again."
        ) from error


def _choose(where: str, schema: Any, config: SourceConfig) -> tuple[Fields, list[str]]:
    """The fields to read, and the columns to load: those, and any other that may hold text."""
    import pyarrow as pa

    kinds = {column.name: str(column.type) for column in schema}
    strings = [name for name, kind in kinds.items() if _STRINGS.search(kind) and not _BYTES.search(kind)]
    nested = [column.name for column in schema if column.name in strings and pa.types.is_nested(column.type)]
    textual = [name for name in strings if name not in nested and "string" in kinds[name]]
    fields = choose_fields(where, schema.names, textual, config, nested)
    return fields, [name for name in schema.names if name in (*fields.names, *strings)]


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


def looks_like_glob(path: str) -> bool:
    return any(char in str(Path(path).expanduser().resolve()) for char in "[*?")


def read_dataset(config: SourceConfig) -> Iterator[Record]:
    name = str(Path(config.path).expanduser().absolute()) if config.path else str(config.hub_name)
    stack = ExitStack()
    try:
        dataset = _open_dataset(name, config, stack)
        if dataset.features:
            fields, columns = _choose(name, dataset.features.arrow_schema, config)
            yield from read_rows(fields, "row", enumerate(dataset.select_columns(columns), 1))
        else:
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
    finally:
        stack.close()


def _open_dataset(name: str, config: SourceConfig, stack: ExitStack) -> Any:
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
    if config.path and looks_like_glob(name):
        # datasets resolves a folder's path and then globs with it, so it gets a plain folder of links.
        plain = Path(stack.enter_context(tempfile.TemporaryDirectory()), "dataset")
        name = str(shutil.copytree(name, plain, copy_function=os.symlink))
    builder = datasets.load_dataset_builder(name, config.hub_config, revision=config.hub_revision)
    if builder.name == "csv":
        builder.config.na_filter = False  # Otherwise pandas reads the texts "NA" and "null" as missing.
    return builder.as_streaming_dataset(split)
