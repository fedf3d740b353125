"""What every reader yields, and how the text is picked out of rows with named fields."""

import itertools
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from freetf.data.config import SourceConfig
from freetf.errors import UserError

# Of one JSON value or table cell, which has to be held in memory. A text file is streamed, and has no limit.
MAX_RECORD_CHARS = 1 << 27
USUAL_NAMES = ("text", "content", "body", "document", "article", "story")
PREVIEW_ROWS = 32


class Document(NamedTuple):
    """A text in consecutive chunks, after a prompt that is read but not scored."""

    chunks: Iterable[bytes]  # UTF-8
    prompt: bytes = b""


class Skip(NamedTuple):
    """Something that gave no document, to be counted and reported."""

    reason: str


Record = Document | Skip


def fold(name: str) -> str:
    """A field's name without the differences that people do not see or mean."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def named_fields(config: SourceConfig) -> list[str]:
    """[], [text] or [prompt, completion]."""
    names = config.text_field, config.prompt_field, config.completion_field
    return [name for name in names if name is not None]


def choose_fields(
    where: str, names: Collection[str], textual: Collection[str], config: SourceConfig
) -> list[str]:
    """[text] or [prompt, completion], out of `names`. `textual` are those that may hold text."""
    listed = _listed(names)
    chosen = []
    for wanted in named_fields(config):
        found = [name for name in names if name == wanted] or [n for n in names if fold(n) == fold(wanted)]
        if len(found) != 1:
            raise UserError(
                f"{where} has {'several fields' if found else 'no field'} called {wanted!r}. Its fields "
                f"are {listed}. Name one of those, or leave this file out of data.path."
            )
        chosen += found
    if chosen:
        return chosen
    found = [name for name in names if fold(name) in USUAL_NAMES] or list(textual)
    if len(found) == 1:
        return found
    problem = f"could have its text in any of {_listed(found)}" if found else f"has no text among {listed}"
    raise UserError(
        f"{where} {problem}. Set data.text_field (or data.prompt_field and data.completion_field), "
        "or leave this file out of data.path."
    )


def refuse_labels(
    where: str, fields: list[str], preview: Iterable[Mapping[str, Any]], config: SourceConfig
) -> None:
    """A field chosen only as the one plain string may be an id, with the text nested beside it."""
    if named_fields(config) or fold(field := fields[0]) in USUAL_NAMES:
        return
    rows = list(preview)
    values = [row[field] for row in rows if isinstance(row.get(field), str)]
    others = dict.fromkeys(name for row in rows for name in row if name != field)
    size = sum(map(len, values))
    nested = [name for name in others if sum(_text_size(row.get(name)) for row in rows) > size]
    if nested and all(len(value.split()) <= 1 for value in values):
        raise UserError(
            f"{where} has only single words in {field!r}, and more text nested in {_listed(nested)}. "
            "Set data.text_field to the one you mean, or save each row's text as one string."
        )


def _text_size(value: Any) -> int:
    pending, size = [value], 0
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
    return size


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in itertools.islice(names, 12)) or "no fields"


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: a record is longer than {MAX_RECORD_CHARS:,} characters. "
        "Split it, or save it as a text file, which may have any length."
    )


def to_record(place: str, number: int, fields: list[str], values: list[Any]) -> Record:
    """The `values` of `fields` in the row that messages call "`place` `number`"."""
    encoded = []
    for field, value in zip(fields, values, strict=True):
        if value is None:
            return Skip("null text" if len(fields) == 1 else "null prompt or completion")
        if not isinstance(value, str):
            raise UserError(
                f"{place} {number}: {field!r} holds {type(value).__name__} {str(value)[:40]}, not text. "
                "Store it as a string, or name another field."
            )
        if len(value) > MAX_RECORD_CHARS:
            raise too_long(f"{place} {number}")
        try:
            encoded.append(value.encode())
        except UnicodeEncodeError as error:
            raise UserError(
                f"{place} {number}: {field!r} holds half of a surrogate pair, {value[error.start]!a}, "
                "which is not a character. Remove it."
            ) from error
    return Document(encoded[-1:], *encoded[:-1])


def read_mappings(
    where: str, unit: str, rows: Iterator[tuple[int, Mapping[str, Any]]], config: SourceConfig
) -> Iterator[Record]:
    """Numbered rows that need not all have the same fields. The first few decide which to read."""
    preview = list(itertools.islice(rows, PREVIEW_ROWS))
    if not preview:
        yield Skip("empty file")
        return
    items = [item for _, row in preview for item in row.items()]
    names = list(dict.fromkeys(name for name, _ in items))
    textual = list(dict.fromkeys(name for name, value in items if isinstance(value, str)))
    fields = choose_fields(where, names, textual, config)
    refuse_labels(where, fields, [row for _, row in preview], config)
    place = f"{where}, {unit}"
    for number, row in itertools.chain(preview, rows):
        if all(field in row for field in fields):
            yield to_record(place, number, fields, [row[field] for field in fields])
        else:
            yield Skip(f"row without {' or '.join(map(repr, fields))}")
