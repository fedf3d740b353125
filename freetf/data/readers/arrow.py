"""Arrow tables, a few rows at a time: Parquet and Arrow files, and the files of datasets."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from freetf.data.config import SourceConfig
from freetf.data.names import fold
from freetf.data.readers.fields import ID_COLUMNS, matters_in_any_type, named_fields
from freetf.data.readers.records import Record, read_mappings
from freetf.data.readers.text import format_suffix, open_bytes
from freetf.errors import UserError
from freetf.io import parse_json, read_json

_ROWS_AT_ONCE = 256
_INFO = "dataset_info.json"
# In the name of a column's type. Pictures and sounds have a path beside their bytes, and need a decoder.
_STRINGS, _BYTES = re.compile(r"string|arrow\.json"), re.compile(r": \w*binary")


def read_parquet(path: Path, config: SourceConfig) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with _seekable(path) as file:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from read_table(
                str(path),
                table.schema_arrow,
                lambda names: _rows(table.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False)),
                config,
            )
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"{path} is cut off or is not Parquet ({error}). Copy or download it again."
        ) from error


def read_arrow(path: Path, config: SourceConfig) -> Iterator[Record]:
    """Either of Arrow's two formats: the stream that datasets writes, or the file, also called Feather."""
    import pyarrow as pa

    try:
        with _seekable(path) as file:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            table = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
            batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
            yield from read_table(
                str(path), table.schema, lambda names: _rows(batch.select(names) for batch in batches), config
            )
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is cut off or is not Arrow ({error}). Copy or download it again.") from error


def read_table(
    where: str, schema: Any, load: Callable[[list[str]], Iterable[dict[str, Any]]], config: SourceConfig
) -> Iterator[Record]:
    """`load` gives the rows with the columns asked for: those named, and any with text, ids or flags."""
    import pyarrow as pa

    wanted = [f"{fold(name)}." for name in (*named_fields(config), *ID_COLUMNS)]
    columns, loaded = [], {}
    for column in schema:
        kind, nested = str(column.type), pa.types.is_nested(column.type)
        strings = bool(_STRINGS.search(kind)) and not _BYTES.search(kind)
        columns.append((column.name, strings and not nested and "string" in kind, strings and nested))
        matters = matters_in_any_type(column.name) and not _BYTES.search(kind)
        if strings or matters or any(name.startswith(f"{fold(column.name)}.") for name in wanted):
            loaded[column.name] = column.type if strings and nested else None
    # With no column to load there would be no rows, and no word of the columns that there are.
    rows = (
        {name: _as_json(row[name], kind) for name, kind in loaded.items()}
        for row in (load(list(loaded)) if loaded else [{}])
    )
    yield from read_mappings(where, "row", enumerate(rows, 1), config, columns=columns)


def _rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()


def _as_json(value: Any, kind: Any, listed: bool = False) -> Any:
    """The value as it was before it got this type, which gives each object in a list every other's keys."""
    if kind is None:
        return value
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_json(inner, kind.value_type, True) for inner in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        kept = (key for key, inner in value.items() if inner is not None or not listed)
        return {key: _as_json(value[key], kind.field(key).type, listed) for key in kept}
    if listed and isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError):  # datasets has already parsed its own, which may have held a string
            return parse_json(value)
    return value


def without_other_splits(files: Sequence[Path]) -> tuple[list[Path], int]:
    """Of each folder from `save_to_disk`, only the training data; and how many other splits there were."""
    found = {(file.parent, file.name) for file in files}
    saved = {folder for folder, name in found if name == "state.json" and (folder, _INFO) in found}
    parents = {folder for folder, name in found if name == "dataset_dict.json"}
    others = {folder for folder in saved if folder.parent in parents and folder.name != "train"}
    data = {file for folder in saved - others for file in _saved_files(folder)}
    kept = [file for file in files if file in data or file.parent not in saved]
    return [file for file in kept if file.name != "dataset_dict.json"], len(others)


def _saved_files(folder: Path) -> list[Path]:
    try:
        files = [folder / file["filename"] for file in read_json(folder / "state.json")["_data_files"]]
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / 'state.json'} lists no data files. Save the dataset again.") from error
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"{missing[0]} is missing from its dataset. Copy or save the dataset again.")
    return files


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        # Some writers add .gz to a Parquet file's name for the compression inside it.
        if path.suffix.lower() == format_suffix(path) or file.read(4) == b"PAR1":
            file.seek(0)
            yield file
            return
    with tempfile.TemporaryFile() as copy:
        with open_bytes(path) as packed:
            shutil.copyfileobj(packed, copy)
        copy.seek(0)
        yield copy
