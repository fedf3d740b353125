"""What every reader yields, and how rows with named fields become documents."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from freetf.data.config import SourceConfig
from freetf.data.names import fill_template, fold, template_names, unnest
from freetf.data.readers.conversations import pack_conversation, read_history, read_turns
from freetf.data.readers.fields import ID_COLUMNS, Fields, choose_fields, holds_nested_text, named_fields
from freetf.data.readers.token_ids import is_numbers, pack_ids
from freetf.errors import UserError

# Of one JSON value or table cell, which has to be held in memory. A text file is streamed, and has no limit.
MAX_RECORD_CHARS = 1 << 27
PREVIEW_ROWS = 32


class Document(NamedTuple):
    """A text in consecutive chunks, after a prompt that is read but not scored."""

    chunks: Iterable[bytes]  # UTF-8
    prompt: bytes = b""
    kind: str = "text"  # as in Fields. A conversation or a row of ids is one JSON value.


class Skip(NamedTuple):
    """Something that gave no document, to be counted and reported."""

    reason: str


# A table's Fields come before its rows, and go on counting. So they can be judged wherever reading stops.
Record = Document | Skip | Fields


class Section(NamedTuple):
    """Some consecutive files of a source. It pickles, so that any process can read it."""

    signature: object  # JSON-like; differs whenever the records may
    read: Callable[[], Iterator[Record]]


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
    if fields.kind in ("text", "pair"):
        prompt = _prompt(place, number, fields, row) if fields.prompt else b""
        return Document([_encoded(place, number, fields.text, row[fields.text])], prompt, fields.kind)
    if row[fields.text] == "":
        return Skip("empty text")
    beside = {part: row[name] for part, name in fields.beside.items() if row.get(name) is not None}
    try:
        if fields.kind == "chat":
            packed = _conversation(place, number, fields, row, beside)
        elif odd := (fields.beside.keys() - beside.keys()) or _late_columns(fields, row):
            raise ValueError(f"only some of the rows have {min(odd)!r}. Give it to all of them, or to none.")
        else:
            packed = pack_ids(fields.text, row[fields.text], beside)
    except ValueError as error:
        raise UserError(f"{place} {number}: {error}") from error
    if packed is None:
        return Skip(
            "conversation with no reply or a null turn"
            if fields.kind == "chat"
            else "row with no id to score"
        )
    return Document([packed], kind=fields.kind)


def _late_columns(fields: Fields, row: Mapping[str, Any]) -> set[str]:
    return {name for name in ID_COLUMNS[1:] if name not in fields.beside and is_numbers(row.get(name))}


def _prompt(place: str, number: int, fields: Fields, row: Mapping[str, Any]) -> bytes:
    values = [row.get(name) for name in fields.prompt]
    if fields.template is not None:
        values = [str(value) if isinstance(value, int | float) else value for value in values]
    parts = [
        b"" if value is None else _encoded(place, number, name, value)
        for name, value in zip(fields.prompt, values, strict=True)
    ]
    if fields.template is None:
        return b"\n\n".join(filter(None, parts))
    named = dict(zip(template_names(fields.template), parts, strict=True))
    return fill_template(fields.template, lambda name: named[name].decode()).encode()


def _conversation(
    place: str, number: int, fields: Fields, row: Mapping[str, Any], beside: Mapping[str, Any]
) -> bytes | None:
    context: list[dict[str, Any]] = []
    if len(fields.prompt) == 1 and fields.template is None:
        context += read_turns(row[fields.prompt[0]], fields.prompt[0], "user")
    elif fields.prompt:
        context.append({"role": "user", "content": _prompt(place, number, fields, row).decode()})
    turns = read_turns(row[fields.text], fields.text, "assistant" if fields.prompt else None)
    if history := beside.get("history"):
        context, turns = [], [*read_history(history, "history"), *context, *turns]
    return pack_conversation(context, turns, beside.get("system"), beside.get("tools"))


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


def read_mappings(
    where: str,
    unit: str,
    rows: Iterator[tuple[int, Mapping[str, Any]]],
    config: SourceConfig,
    beside: Iterable[tuple[str, Any]] = (),
    columns: Sequence[tuple[str, bool, bool]] = (),
) -> Iterator[Record]:
    """Numbered rows that need not all have the same fields, and what the file holds `beside` them.

    A schema gives `columns`: the name of each, whether it is a string, and whether it has any deeper down.
    """
    wanted = [fold(name) for name in named_fields(config)]
    if any("." in name for name in wanted):
        rows = ((number, unnest(row, wanted)) for number, row in rows)
    preview = list(itertools.islice(rows, PREVIEW_ROWS))
    if not preview:
        yield Skip("empty file")
        return
    items = [item for _, row in preview for item in row.items()]
    kinds = columns or [(name, isinstance(value, str), holds_nested_text(value)) for name, value in items]
    names = list(dict.fromkeys([*(name for name, _, _ in kinds), *(name for name, _ in items)]))
    textual = list(dict.fromkeys(name for name, is_string, _ in kinds if is_string))
    nested = list(dict.fromkeys(name for name, _, has_strings in kinds if has_strings))
    fields = choose_fields(where, names, textual, config, [row for _, row in preview], nested)
    for name, value in beside:
        fields.leave_unread(name, value)
    yield fields
    place = f"{where}, {unit}"
    for number, row in itertools.chain(preview, rows):
        fields.count(row.items())
        yield to_record(place, number, fields, row)
