"""What every reader yields, and how rows with named fields become documents."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from freetf.data.config import SourceConfig
from freetf.data.readers.fields import Fields, choose_fields, holds_nested_text
from freetf.errors import UserError

# Of one JSON value or table cell, which has to be held in memory. A text file is streamed, and has no limit.
MAX_RECORD_CHARS = 1 << 27
PREVIEW_ROWS = 32


class Document(NamedTuple):
    """A text in consecutive chunks, after a prompt that is read but not scored."""

    chunks: Iterable[bytes]  # UTF-8
    prompt: bytes = b""


class Skip(NamedTuple):
    """Something that gave no document, to be counted and reported."""

    reason: str


# A table's Fields come before its rows, and go on counting. So they can be judged wherever reading stops.
Record = Document | Skip | Fields


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: a record is longer than {MAX_RECORD_CHARS:,} characters. "
        "Split it, or save it as a text file, which may have any length."
    )


def to_record(place: str, number: int, fields: Fields, row: Mapping[str, Any]) -> Record:
    """Of the row that messages call "`place` `number`". A prompt's filled fields are its paragraphs."""
    needed = [fields.text] if any(map(row.get, fields.prompt[1:])) else [*fields.prompt[:1], fields.text]
    for name in needed:
        if name not in row:
            return Skip(f"row without {' or '.join(map(repr, needed))}")
        if row[name] is None:
            return Skip("null prompt or completion" if fields.prompt else "null text")
    prompt = [_encoded(place, number, name, row[name]) for name in fields.prompt if row.get(name) is not None]
    text = _encoded(place, number, fields.text, row[fields.text])
    return Document([text], b"\n\n".join(filter(None, prompt)))


def _encoded(place: str, number: int, name: str, value: Any) -> bytes:
    if not isinstance(value, str):
        raise UserError(
            f"{place} {number}: {name!r} holds {type(value).__name__} {str(value)[:40]}, not text. "
            "Store it as a string, or name another field."
        )
    if len(value) > MAX_RECORD_CHARS:
        raise too_long(f"{place} {number}")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{place} {number}: {name!r} holds half of a surrogate pair, {value[error.start]!a}, "
            "which is not a character. Remove it."
        ) from error


def read_rows(fields: Fields, unit: str, rows: Iterable[tuple[int, Mapping[str, Any]]]) -> Iterator[Record]:
    yield fields
    place = f"{fields.where}, {unit}"
    for number, row in rows:
        fields.count(row.items())
        yield to_record(place, number, fields, row)


def read_mappings(
    where: str,
    unit: str,
    rows: Iterator[tuple[int, Mapping[str, Any]]],
    config: SourceConfig,
    beside: Iterable[tuple[str, Any]] = (),
) -> Iterator[Record]:
    """Numbered rows that need not all have the same fields, and what the file holds `beside` them."""
    preview = list(itertools.islice(rows, PREVIEW_ROWS))
    if not preview:
        yield Skip("empty file")
        return
    items = [item for _, row in preview for item in row.items()]
    names = list(dict.fromkeys(name for name, _ in items))
    textual = list(dict.fromkeys(name for name, value in items if isinstance(value, str)))
    nested = list(dict.fromkeys(name for name, value in items if holds_nested_text(value)))
    fields = choose_fields(where, names, textual, config, nested)
    for name, value in beside:
        fields.leave_unread(name, value)
    yield from read_rows(fields, unit, itertools.chain(preview, rows))
