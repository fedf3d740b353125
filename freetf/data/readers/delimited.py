"""CSV and TSV, with any usual delimiter, and perhaps a title. Every cell is text."""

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
from freetf.data.readers.files import format_suffix, open_text
from freetf.data.readers.records import MAX_RECORD_CHARS, PREVIEW_ROWS, Record, Skip, to_records, too_long
from freetf.errors import UserError

_PREVIEW_LINES = 256
_NO_DELIMITER = "\x1f"
_NUMBER = re.compile(r"[-+\d\s.,:/]*")  # or a date, or nothing

_Rows = list[tuple[int, list[str]]]  # each with the line that it starts on


class _Header(NamedTuple):
    """A table's row of column names, and its delimiter."""

    delimiter: str
    line: int
    names: list[str]
    strings: list[str]  # the columns that hold more than numbers; only for a header with no known name


def read_delimited(path: Path, config: SourceConfig, whole: bool) -> Iterator[Record]:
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
        body = [row for line, row in head if line > header.line and not _is_header(header, row)]
        first = [dict(zip(header.names, row, strict=False)) for row in body]
        fields = choose_fields(f"{path}, line {header.line},", header.names, header.strings, config, first)
        yield fields
        place, used = f"{path}, line", fields.names
        for line, row in itertools.chain(head, rows):
            if line == header.line:
                continue
            if not _filled(row):
                yield Skip("blank row")
            elif line < header.line:
                yield Skip("row above the header")
            elif (width > 1 or fields.kind != "text") and _is_header(header, row):
                yield Skip("repeated header")
            elif len(row) < _width(header.names) or _width(row) > width:
                raise UserError(
                    f"{path}, line {line}: {len(row)} cells where the header has {width}. Complete or "
                    f"remove the row, and put double quotes around texts with {header.delimiter!r} "
                    "or a line break."
                )
            else:
                cells = list(zip(header.names, row, strict=False))
                fields.note_row((name, cell) for name, cell in cells if name in used or is_text(cell))
                every = _every_cell(f"{place} {line}", cells) if whole else None
                yield from to_records(place, line, fields, dict(cells), every)


def _every_cell(place: str, cells: list[tuple[str, str]]) -> dict[str, str]:
    """The cells by their columns' names, without the empty columns that a spreadsheet adds."""
    values = {name: cell for name, cell in cells if name or cell}
    if lost := [name for name, cell in cells if cell and values[name] != cell]:
        raise UserError(f"{place}: two columns are called {lost[0][:40]!r}. Rename one.")
    return values


def _find_header(path: Path, lines: list[str], config: SourceConfig) -> _Header:
    """The header among a file's first lines, found by parsing them with each delimiter.

    csv.Sniffer goes by how often a character occurs, and prose is full of commas.
    """
    tables: dict[str, _Rows] = {}
    for delimiter in "\t,;|" if format_suffix(path) == ".tsv" else ",;\t|":
        rows = tables[delimiter] = []
        with suppress(UserError):  # The wrong delimiter, or the preview's end. Reading reports the rest.
            for row in itertools.islice(_rows(path, lines, delimiter), PREVIEW_ROWS):
                rows.append(row)

    if headers := [header for table in tables.items() for header in _named_headers(*table, config)]:
        header = min(headers, key=lambda header: (header.line, -len(header.names)))
        if all(len(header.names) == 1 for header in headers):
            # One column shows no delimiter, so a comma or a semicolon in a row is part of its text.
            return header._replace(delimiter=_NO_DELIMITER)
        return header

    headers = [found for table in tables.items() if (found := _header_by_shape(*table))]
    if not headers:
        list(_rows(path, lines, next(iter(tables))))  # Bad quoting may be why, and raises its own error.
        raise UserError(f"{path} has no header in its first {PREVIEW_ROWS} rows. Remove what precedes it.")
    header = max(headers, key=lambda header: (len(header.names) > 1, -header.line, len(header.names)))
    # Words that stand above numbers show that the row is a header.
    above_numbers = [name for name in header.names if name not in header.strings]
    known = named_fields(config) or {*CHAT_NAMES, "input_ids"} & set(map(fold, header.names))
    if not known and len(header.strings) == 1 and all(map(_NUMBER.fullmatch, above_numbers)):
        raise UserError(
            f"{path}, line {header.line}: cannot tell whether {header.strings[0][:40]!r} is a column's name. "
            "If it is, set data.text_field to it; if not, add a header row that names the column 'text'."
        )
    return header


def _named_headers(delimiter: str, rows: _Rows, config: SourceConfig) -> Iterator[_Header]:
    """The rows that have a wanted name, and nothing above them but a title."""
    for i, (line, names) in enumerate(rows):
        above = [_filled(row) for _, row in rows[:i]]
        # A blank row ends a title, unless one follows every row.
        set_off = above[-1:] == [0] and any(_filled(row) for _, row in rows[i + 1 : i + 2])
        wide = sum(cells >= max(2, _filled(names)) for cells in above)
        # A named column vouches for one line of title with a delimiter in it, but not for a row of data.
        numbers = any(name.strip() and _NUMBER.fullmatch(name) for name in names)
        vouched = named_fields(config) and wide == 1 and not numbers
        if (not wide or set_off or vouched) and wanted_names(config) & set(map(fold, names)):
            yield _Header(delimiter, line, names, [])


def _header_by_shape(delimiter: str, rows: _Rows) -> _Header | None:
    """The first row of the commonest width, after Excel's "sep=" line and a title."""
    rows = [(line, row) for line, row in rows if line > 1 or not "".join(row).startswith("sep=")]
    top = list(itertools.takewhile(lambda item: _filled(item[1]) <= 1, rows))
    if len(top) < len(rows):  # A blank row ends a title.
        rows = rows[max((i for i, (_, row) in enumerate(top) if not _filled(row)), default=0) :]
    if not (widths := Counter(len(row) for _, row in rows if _filled(row))):
        return None
    width = max(widths, key=lambda width: (widths[width], width))
    (line, names), *body = [(line, row) for line, row in rows if len(row) == width and _filled(row)]
    strings = [name for i, name in enumerate(names) if not all(_NUMBER.fullmatch(row[i]) for _, row in body)]
    return _Header(delimiter, line, names, strings)


def _is_header(header: _Header, row: list[str]) -> bool:
    return bool(row) and [row[0].lstrip("\ufeff"), *row[1:]] == header.names


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise UserError(f"{path}, line {number}: {too_long()}")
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
            raise UserError(f"{path}, line {line}: {too_long()}") from error
        raise UserError(
            f"{path}, line {line}: bad quoting ({error}). A cell that starts with a double quote must end "
            'with one, and those inside it must be doubled (""). Mend the row, or save the file as JSONL.'
        ) from error


def _filled(row: list[str]) -> int:
    """The number of cells that are not blank."""
    return sum(bool(cell.strip()) for cell in row)


def _width(row: list[str]) -> int:
    """The row's width without the empty cells at its end."""
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)
