"""CSV and TSV. Every cell is text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from freetf.data.config import SourceConfig
from freetf.data.names import fold
from freetf.data.readers.fields import CHAT_NAMES, choose_fields, is_text, named_fields, wanted_names
from freetf.data.readers.records import MAX_RECORD_CHARS, PREVIEW_ROWS, Record, Skip, to_records, too_long
from freetf.data.readers.text import format_suffix, open_text
from freetf.errors import UserError

_PREVIEW_LINES = 256
_NO_DELIMITER = "\x1f"
_NUMBER = re.compile(r"[-+\d\s.,:/]*")  # or a date, or nothing


class _Header(NamedTuple):
    delimiter: str
    line: int
    names: list[str]
    textual: list[str]


def read_delimited(path: Path, config: SourceConfig) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    with open_text(path, config.encoding) as file:
        lines = _lines(path, file)
        preview = list(itertools.islice(lines, _PREVIEW_LINES))
        if not any(line.strip() for line in preview) and len(preview) < _PREVIEW_LINES:
            yield Skip("empty file")
            return
        header = _find_header(path, preview, config)
        width = len(header.names)
        # Spaces after the header's delimiters show that such spaces are layout, and not text.
        spaced = width > 1 and all(name.startswith(" ") for name in header.names[1:])
        rows = _rows(path, itertools.chain(preview, lines), header.delimiter, spaced)
        head = list(itertools.islice(rows, header.line + PREVIEW_ROWS))
        body = [row for line, row in head if line > header.line and not _repeats(header, row)]
        first = [dict(zip(header.names, row, strict=False)) for row in body]
        fields = choose_fields(f"{path}, line {header.line},", header.names, header.textual, config, first)
        yield fields
        place, used = f"{path}, line", fields.names
        for line, row in itertools.chain(head, rows):
            if line == header.line:
                continue
            if not _filled(row):
                yield Skip("blank row")
            elif line < header.line:
                yield Skip("row above the header")
            elif (width > 1 or fields.kind != "text") and _repeats(header, row):
                yield Skip("repeated header")
            elif len(row) < _used(header.names) or _used(row) > width:
                raise UserError(
                    f"{path}, line {line}: {len(row)} cells where the header has {width}. Complete or "
                    f"remove the row, and put double quotes around texts with {header.delimiter!r} "
                    "or a line break."
                )
            else:
                cells = list(zip(header.names, row, strict=False))
                fields.count((name, cell) for name, cell in cells if name in used or is_text(cell))
                yield from to_records(place, line, fields, dict(cells))


def _repeats(header: _Header, row: list[str]) -> bool:
    return bool(row) and [row[0].lstrip("\ufeff"), *row[1:]] == header.names


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise too_long(f"{path}, line {number}")
        yield line


def _rows(
    path: Path, lines: Iterable[str], delimiter: str, spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, line {line}") from error
        raise UserError(
            f"{path}, line {line}: bad quoting ({error}). A cell that starts with a double quote must end "
            'with one, and those inside it must be doubled (""). Mend the row, or save the file as JSONL.'
        ) from error


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _used(row: list[str]) -> int:
    """The row's width without the empty cells at its end."""
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)


def _find_header(path: Path, lines: list[str], config: SourceConfig) -> _Header:
    """The delimiter and the row under which a wanted name shows up. Only a title may precede it.

    csv.Sniffer goes by how often a character occurs, and prose is full of commas.
    """
    wanted = wanted_names(config)
    tables: dict[str, list[tuple[int, list[str]]]] = {}
    for delimiter in "\t,;|" if format_suffix(path) == ".tsv" else ",;\t|":
        rows = tables[delimiter] = []
        with suppress(UserError):  # The wrong delimiter, or the preview's end. Reading reports the rest.
            for row in itertools.islice(_rows(path, lines, delimiter), PREVIEW_ROWS):
                rows.append(row)

    headers = []
    for delimiter, rows in tables.items():
        for i, (line, names) in enumerate(rows):
            above = [_filled(row) for _, row in rows[:i]]
            # A blank row ends a title, unless one follows every row.
            set_off = above[-1:] == [0] and any(_filled(row) for _, row in rows[i + 1 : i + 2])
            wide = sum(cells >= max(2, _filled(names)) for cells in above)
            # A named column vouches for one line of title with a delimiter in it, but not for a row of data.
            numbers = any(name.strip() and _NUMBER.fullmatch(name) for name in names)
            vouched = named_fields(config) and wide == 1 and not numbers
            if (not wide or set_off or vouched) and wanted & set(map(fold, names)):
                headers.append(_Header(delimiter, line, names, []))
    if headers and all(len(header.names) == 1 for header in headers):
        # One column shows no delimiter, so a comma or a semicolon in a row is part of its text.
        return min(headers, key=lambda header: header.line)._replace(delimiter=_NO_DELIMITER)
    if headers:
        return min(headers, key=lambda header: (header.line, -len(header.names)))

    # No known name. The first row of the commonest width is a header if words in it stand above numbers.
    headers = []
    for delimiter, rows in tables.items():
        rows = [
            (line, row) for line, row in rows if line > 1 or not "".join(row).startswith("sep=")
        ]  # Excel's
        top = list(itertools.takewhile(lambda item: _filled(item[1]) <= 1, rows))
        if len(top) < len(rows):  # A blank row ends a title.
            rows = rows[max((i for i, (_, row) in enumerate(top) if not _filled(row)), default=0) :]
        widths = Counter(len(row) for _, row in rows if _filled(row))
        if widths:
            width = max(widths, key=lambda width: (widths[width], width))
            (line, names), *body = [item for item in rows if len(item[1]) == width and _filled(item[1])]
            textual = [
                n for i, n in enumerate(names) if not all(_NUMBER.fullmatch(row[i]) for _, row in body)
            ]
            headers.append(_Header(delimiter, line, names, textual))
    if not headers:
        list(_rows(path, lines, next(iter(tables))))
        raise UserError(f"{path} has no header in its first {PREVIEW_ROWS} rows. Remove what precedes it.")
    header = max(headers, key=lambda header: (len(header.names) > 1, -header.line, len(header.names)))
    above_numbers = [name for name in header.names if name not in header.textual]
    known = named_fields(config) or {*CHAT_NAMES, "input_ids"} & set(map(fold, header.names))
    if not known and len(header.textual) == 1 and all(map(_NUMBER.fullmatch, above_numbers)):
        raise UserError(
            f"{path}, line {header.line}: cannot tell whether {header.textual[0][:40]!r} is a column's name. "
            "If it is, set data.text_field to it; if not, add a header row that names the column 'text'."
        )
    return header
