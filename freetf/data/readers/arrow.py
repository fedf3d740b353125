"""Arrow tables, a few rows at a time: Parquet files, Arrow files and Hugging Face datasets."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from freetf import hub
from freetf.data.config import SourceConfig
from freetf.data.readers.fields import is_named, is_read_in_any_type
from freetf.data.readers.files import format_suffix, open_bytes
from freetf.data.readers.records import Record, Section, read_mappings
from freetf.errors import UserError
from freetf.io import parse_json

_ROWS_AT_ONCE = 256
# In the name of a column's type. Pictures and sounds have a path beside their bytes, and need a decoder.
_STRINGS, _BYTES = re.compile(r"string|arrow\.json"), re.compile(r": \w*binary")


def read_parquet(path: Path, config: SourceConfig, whole: bool) -> Iterator[Record]:
    import pyarrow.parquet as pq

    with _open_table(path, "Parquet") as file:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        load = partial(table.iter_batches, _ROWS_AT_ONCE, use_threads=False)
        yield from _read_table(
            str(path), table.schema_arrow, lambda names: _rows(load(columns=names)), config, whole
        )


def read_arrow(path: Path, config: SourceConfig, whole: bool) -> Iterator[Record]:
    """The records of either Arrow format: the stream that datasets writes, or the file called Feather."""
    import pyarrow as pa

    with _open_table(path, "Arrow") as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        table = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
        yield from _read_table(
            str(path),
            table.schema,
            lambda names: _rows(batch.select(names) for batch in batches),
            config,
            whole,
        )


def pin_revision(config: SourceConfig) -> str:
    """The commit at which to read a dataset of the hub."""

    def ask() -> str:
        with _explaining_dataset(config, commit=None):
            return hub.dataset_commit(str(config.hub_name), config.hub_revision)

    return hub.retry_on_outage(ask)


@contextmanager
def dataset_sections(config: SourceConfig, signature: object) -> Iterator[list[Section]]:
    """A section for each of a dataset's files. On the hub, `config.hub_revision` must be a commit."""
    name, commit = _dataset_name(config), config.hub_revision if hub.has_commits(config.hub_name) else None

    def open_whole() -> tuple[Any, int, list[str]]:
        with _explaining_dataset(config, commit):
            opened = _open_dataset(config, stack)
            if commit:
                # fsspec leaves out a folder that it fails to list. So list twice, with the hub up in between.
                hub.dataset_commit(name, commit)
                if _open_dataset(config, stack)[1:] != opened[1:]:
                    raise hub.OutageError(f"the hub listed the files of {name} only in part.")
            return opened

    with ExitStack() as stack:
        dataset, count, files = hub.retry_on_outage(open_whole)
        read = partial(_read_shard, config, commit, dataset, count)
        yield [Section([signature, count, n, files[n : n + 1]], partial(read, n)) for n in range(count)]


def _read_table(
    where: str,
    schema: Any,
    load: Callable[[list[str]], Iterable[dict[str, Any]]],
    config: SourceConfig,
    whole: bool = False,
) -> Iterator[Record]:
    """A table's records. `load` gives its rows, with only the columns that it is asked for."""
    import pyarrow as pa

    is_string, loaded = {}, {}
    for column in schema:
        kind, nested = str(column.type), pa.types.is_nested(column.type)
        binary = bool(_BYTES.search(kind))
        has_strings = bool(_STRINGS.search(kind)) and not binary
        is_string[column.name] = has_strings and not nested and "string" in kind
        wanted = is_named(column.name, config) or (is_read_in_any_type(column.name) and not binary)
        if whole or has_strings or wanted:
            loaded[column.name] = column.type if has_strings and nested else None
    # With no column to load there would be no rows, and no word of the columns that there are.
    rows = (
        {name: _as_json(row[name], kind) for name, kind in loaded.items()}
        for row in (load(list(loaded)) if loaded else [{}])
    )
    yield from read_mappings(where, "row", enumerate(rows, 1), config, is_string=is_string, whole=whole)


def _rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()


def _as_json(value: Any, kind: Any, listed: bool = False) -> Any:
    """The JSON value behind an Arrow value, whose type gives each object in a list every other's keys."""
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


@contextmanager
def _open_table(path: Path, form: str) -> Iterator[IO[bytes]]:
    """A file that can seek, and so a decompressed copy if need be. `form` names its format in errors."""
    import pyarrow as pa

    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            # Some writers add .gz to a Parquet file's name for the compression inside it.
            if path.suffix.lower() != format_suffix(path) and file.read(4) != b"PAR1":
                file = stack.enter_context(tempfile.TemporaryFile())
                with open_bytes(path) as decompressed:
                    shutil.copyfileobj(decompressed, file)
            file.seek(0)
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"{path} is cut off or is not {form} ({error}). Copy or download it again."
        ) from error


def _open_dataset(config: SourceConfig, stack: ExitStack) -> tuple[Any, int, list[str]]:
    """The dataset, the number of its shards, and the names of its files on the hub."""
    import datasets  # It takes seconds to import, and no other source needs it.

    name, split = _dataset_name(config), config.hub_split or "train"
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
    if type(builder).__name__ == "Cache" and hub.has_commits(config.hub_name):
        # After a failed request, datasets takes whatever revision it once downloaded.
        raise hub.OutageError(f"the hub did not deliver {name}.")
    dataset = builder.as_streaming_dataset(split)
    files = (builder.config.data_files or {}).get(split)
    # The shards of joined splits, such as "train+test", need not be in the order of the rows.
    return dataset, dataset.num_shards if files else 1, list(files) if files and config.hub_name else []


def _read_shard(
    config: SourceConfig, commit: str | None, dataset: Any, count: int, number: int
) -> Iterator[Record]:
    where = _dataset_name(config)
    with _explaining_dataset(config, commit):
        if count > 1:
            where = f"{where} (part {number + 1} of {count})"
            dataset = dataset.shard(count, number, contiguous=True)
        if dataset.features:
            yield from _read_table(where, dataset.features.arrow_schema, dataset.select_columns, config)
        else:
            yield from read_mappings(where, "row", enumerate(dataset, 1), config)


def _dataset_name(config: SourceConfig) -> str:
    return str(Path(config.path).expanduser().absolute()) if config.path else str(config.hub_name)


@contextmanager
def _explaining_dataset(config: SourceConfig, commit: str | None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # datasets passes on the errors of many libraries, with no common base.
        offline = bool(config.hub_name) and hub.datasets_offline()
        if config.hub_name and not offline:
            hub.raise_if_outage(config.hub_name, error, commit)
        reason = " ".join(str(error.__cause__ or error).split())[:300]
        cure = "data.path (for plain files, use data=files)" if config.path else "the network, data.hub_name"
        if offline:
            cure = "HF_HUB_OFFLINE and HF_DATASETS_OFFLINE, which forbid a download, and data.hub_name"
        raise UserError(
            f"Cannot read the dataset {_dataset_name(config)}: {reason or type(error).__name__}\n"
            f"Check {cure}, data.hub_config and data.hub_split."
        ) from error


def looks_like_glob(path: str) -> bool:
    return any(char in str(Path(path).expanduser().resolve()) for char in "[*?")
