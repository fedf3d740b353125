"""What every reader yields, and how rows with named fields become documents."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

from freetf.data.config import SourceConfig
from freetf.data.names import fill_template, fold, template_names, unnest
from freetf.data.readers.conversations import (
    FLAGS,
    Conversation,
    Turn,
    conversation,
    is_turns,
    pack_conversation,
    read_history,
    read_turns,
    switches_off,
    truth,
    unknown_keys,
)
from freetf.data.readers.fields import (
    ID_COLUMNS,
    LIST_NAMES,
    Fields,
    choose_fields,
    holds_nested_text,
    named_fields,
    prompt_fields,
)
from freetf.data.readers.token_ids import is_numbers, pack_ids
from freetf.errors import UserError
from freetf.io import from_json

# Of one JSON value or table cell, which has to be held in memory. A text file is streamed, and has no limit.
MAX_RECORD_CHARS = 1 << 27
PREVIEW_ROWS = 32
_LIST_AS_TEXT = re.compile(r"""\s*\[\s*["'\[\]]""")  # as a table's cell holds it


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
    return UserError(f"{where}: {_over_limit()}")


def _over_limit() -> str:
    return (
        f"a record is longer than {MAX_RECORD_CHARS:,} characters. "
        "Split it, or save it as a text file, which may have any length."
    )


def to_records(place: str, number: int, fields: Fields, row: Mapping[str, Any]) -> list[Record]:
    """The records of the row that messages call "`place` `number`": one, or one for each completion."""
    try:
        if fields.kind in ("pair", "chat") and (flags := _flags_against(fields, row)):
            return [Skip(f"row ruled out by {flags[0]!r}")]
        fields.require_plain(row)
        if not fields.prompt or row.get(fields.text) is None:
            return [_record(fields, row)]
        return [
            _record(fields, {**row, fields.text: one}) for one in _completions(fields.text, row[fields.text])
        ]
    except ValueError as error:
        raise UserError(f"{place} {number}: {error}") from error


def _flags_against(fields: Fields, row: Mapping[str, Any]) -> list[str]:
    """The row's keys that keep it out of training."""
    fields.note_keys(row)
    others = [name for name in row if name not in fields.names and name not in fields.classes]
    fields.flags.update(name for name in others if fold(name) in FLAGS and truth(row[name]) is not None)
    return [name for name in others if switches_off(name, row[name], of_row=True)]


def _completions(name: str, value: Any) -> list[Any]:
    if fold(name) in LIST_NAMES and isinstance(value, str) and _LIST_AS_TEXT.match(value):
        value = from_json(value, name)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return [json.dumps(value)]
    several = isinstance(value, list) and all(isinstance(one, str | None) or is_turns(one) for one in value)
    return (value or [""]) if several else [value]


def _record(fields: Fields, row: Mapping[str, Any]) -> Record:
    needed = [fields.text] if any(map(row.get, fields.prompt[1:])) else [*fields.prompt[:1], fields.text]
    for name in needed:
        if name not in row:
            return Skip(f"row without {' or '.join(map(repr, needed))}")
        if row[name] is None:
            return Skip("null prompt or completion" if fields.prompt else "null text")
    if fields.kind in ("text", "pair"):
        prompt = _prompt(fields, row) if fields.prompt else b""
        return Document([_encoded(fields.text, row[fields.text])], prompt, fields.kind)
    if row[fields.text] == "":
        return Skip("empty text")
    beside = _beside(fields, row)
    if fields.kind == "chat":
        packed, lack = _conversation(fields, row, beside), "conversation with no reply or a null turn"
    elif odd := (fields.beside.keys() - beside.keys()) or _late_columns(fields, row):
        raise ValueError(f"only some of the rows have {min(odd)!r}. Give it to all of them, or to none.")
    else:
        packed, lack = pack_ids(fields.text, row[fields.text], beside), "row with no id to score"
    return Skip(lack) if packed is None else Document([packed], kind=fields.kind)


def _late_columns(fields: Fields, row: Mapping[str, Any]) -> set[str]:
    return {name for name in ID_COLUMNS[1:] if name not in fields.beside and is_numbers(row.get(name))}


def _prompt(fields: Fields, row: Mapping[str, Any]) -> bytes:
    """The prompt's text. Without a template, its filled fields are its paragraphs."""
    values = [row.get(name) for name in fields.prompt]
    if fields.template is not None:
        values = [str(value) if isinstance(value, int | float) else value for value in values]
    parts = [
        b"" if value is None else _encoded(name, value)
        for name, value in zip(fields.prompt, values, strict=True)
    ]
    if fields.template is None:
        return b"\n\n".join(filter(None, parts))
    named = dict(zip(template_names(fields.template), parts, strict=True))
    return fill_template(fields.template, lambda name: named[name].decode()).encode()


def read_prompt(row: Mapping[str, Any], place: str) -> str | Conversation:
    """A row that awaits its reply, read as training reads it. Errors call the row `place`.

    A `prompt` that is a text, with no system text, tools or variables beside it, stays that text.
    A conversation is for `ChatTemplate.prompt(**conversation)`.
    """
    try:
        fields = prompt_fields(row)
        beside, asked = _beside(fields, row), row[fields.prompt[0]]
        plain = isinstance(asked, str) and not is_turns(asked) and not any(beside.values())
        if plain and fold(fields.prompt[0]) == "prompt":
            return asked
        turns = [*read_history(beside.get("history")), *_question(fields, row)]
        if not turns or turns[-1]["role"] == "assistant":
            raise ValueError("the row has nothing to answer: end it with the user's turn.")
        return conversation(turns, beside)
    except ValueError as error:
        raise UserError(f"{place}: {error}") from error


def _beside(fields: Fields, row: Mapping[str, Any]) -> dict[str, Any]:
    return {part: row[name] for part, name in fields.beside.items() if row.get(name) is not None}


def _question(fields: Fields, row: Mapping[str, Any]) -> list[Turn]:
    if len(fields.prompt) == 1 and fields.template is None:
        return read_turns(row[fields.prompt[0]], fields.prompt[0], "user")
    return [{"role": "user", "content": _prompt(fields, row).decode()}] if fields.prompt else []


def _conversation(fields: Fields, row: Mapping[str, Any], beside: Mapping[str, Any]) -> bytes | None:
    context = _question(fields, row)
    turns = read_turns(row[fields.text], fields.text, "assistant" if fields.prompt else None)
    if history := read_history(beside.get("history")):
        context, turns = [], [*history, *context, *turns]
    fields.note_keys(unknown_keys([*context, *turns]))
    return pack_conversation(context, turns, beside)


def _encoded(name: str, value: Any) -> bytes:
    if isinstance(value, date):
        raise ValueError(
            f"{name!r} holds a date, not text. The datasets library makes dates of strings, so read JSON "
            "and CSV files with data=files. Otherwise store it as a string."
        )
    if not isinstance(value, str):
        raise ValueError(
            f"{name!r} holds {type(value).__name__} {str(value)[:40]}, not text. "
            "Store it as a string, or name another field."
        )
    if len(value) > MAX_RECORD_CHARS:
        raise ValueError(_over_limit())
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name!r} holds half of a surrogate pair, {value[error.start]!a}, "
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
        yield from to_records(place, number, fields, row)
