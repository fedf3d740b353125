"""Parquet, a few rows of the needed columns at a time."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from freetf.data.config import SourceConfig
from freetf.data.readers.decoding import open_bytes
from freetf.data.readers.documents import Record
from freetf.data.readers.fields import PREVIEW_ROWS, choose_fields, refuse_labels, to_record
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
