"""What every reader yields, and how rows with named fields become documents."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from freetf.data.config import SourceConfig
from freetf.data.names import ID_COLUMNS, fill_template, fold, template_names, unnest
from freetf.data.readers.conversations import (
    FLAGS,
    Conversation,
    Turn,
    conversation,
    flag_value,
    from_json,
    is_turns,
    pack_conversation,
    read_history,
    read_turns,
    switches_off,
    unknown_keys,
)
from freetf.data.readers.fields import (
    LIST_NAMES,
    Fields,
    Row,
    choose_fields,
    is_numbers,
    named_fields,
    prompt_fields,
)
from freetf.errors import UserError

# Of one JSON value or table cell, which has to be held in memory. A text file is streamed, and has no limit.
MAX_RECORD_CHARS = 1 << 27
PREVIEW_ROWS = 32  # which decide a table's fields
_UNSCORED = -100  # as a label
_LIST_AS_TEXT = re.compile(r"""\s*\[\s*["'\[\]]""")  # as a table's cell holds it


class Document(NamedTuple):
    """A text in consecutive chunks, after a prompt that is read but not scored."""

    chunks: Iterable[bytes]  # UTF-8
    prompt: bytes = b""
    kind: str = "text"  # as in Fields. A conversation or a row of ids is one JSON value.


class Skip(NamedTuple):
    """Something that gave no document, to be counted and reported."""

    reason: str


class WholeRow(NamedTuple):
    """A row with all of its fields, and its documents. A reader yields these if it is asked for `whole`."""

    place: str  # its file and line, for messages
    values: Row
    records: list[Document | Skip]  # one for each completion, also if a flag keeps the row out of training


# A table's Fields come before its rows, and go on noting names. So they are whole wherever reading stops.
Record = Document | Skip | Fields | WholeRow


class Section(NamedTuple):
    """Some consecutive files of a source, which become one segment. Any process can read it: it pickles."""

    signature: object  # JSON-like; differs whenever the records may
    read: Callable[[], Iterator[Record]]


def read_mappings(
    where: str,
    unit: str,
    rows: Iterator[tuple[int, Row]],
    config: SourceConfig,
    wrapper: Row | None = None,
    is_string: Mapping[str, bool] | None = None,
    whole: bool = False,
) -> Iterator[Record]:
    """The records of numbered rows, which need not all have the same fields. `unit` is "line" or "row".

    `wrapper` is what the file holds beside its rows. A schema says of each column whether it `is_string`.
    """
    wanted = [fold(name) for name in named_fields(config)]
    dotted = any("." in name for name in wanted)
    flat = ((number, unnest(row, wanted) if dotted else row, row) for number, row in rows)
    preview = list(itertools.islice(flat, PREVIEW_ROWS))
    if not preview:
        yield Skip("empty file")
        return
    items = [item for _, row, _ in preview for item in row.items()]
    kinds = is_string.items() if is_string else [(name, isinstance(value, str)) for name, value in items]
    names = list(dict.fromkeys(name for name, _ in [*kinds, *items]))
    strings = list(dict.fromkeys(name for name, string in kinds if string))
    yield (fields := choose_fields(where, names, strings, config, [row for _, row, _ in preview], wrapper))
    place = f"{where}, {unit}"
    for number, row, original in itertools.chain(preview, flat):
        fields.note_row(row.items())
        yield from to_records(place, number, fields, row, original if whole else None)


def to_records(place: str, number: int, fields: Fields, row: Row, whole: Row | None) -> Sequence[Record]:
    """The records of the row that messages call "`place` `number`": one, or one for each completion.

    Given the `whole` row as its file has it, they come within a `WholeRow`.
    """
    try:
        if whole is None and fields.kind in ("pair", "chat") and (flags := _flags_against(fields, row)):
            return [Skip(f"row ruled out by {flags[0]!r}")]
        fields.require_plain(row)
        if not fields.prompt or row.get(fields.text) is None:
            records = [_record(fields, row)]
        else:
            completions = _completions(fields.text, row[fields.text])
            records = [_record(fields, {**row, fields.text: one}) for one in completions]
    except ValueError as error:
        raise UserError(f"{place} {number}: {error}") from error
    return records if whole is None else [WholeRow(f"{place} {number}", whole, records)]


def read_prompt(row: Row, place: str) -> str | Conversation:
    """A row that awaits its reply, read as training reads it. Errors call the row `place`.

    A `prompt` that is a text, with no system text, tools or variables beside it, stays that text.
    A conversation is for `ChatTemplate.prompt(**conversation)`.
    """
    try:
        fields = prompt_fields(row)
        extras, asked = _extras(fields, row), row[fields.prompt[0]]
        plain = isinstance(asked, str) and not is_turns(asked) and not any(extras.values())
        if plain and fold(fields.prompt[0]) == "prompt":
            return asked
        turns = [*read_history(extras.get("history")), *_question(fields, row)]
        if not turns or turns[-1]["role"] == "assistant":
            raise ValueError("the row has nothing to answer: end it with the user's turn.")
        return conversation(turns, extras)
    except ValueError as error:
        raise UserError(f"{place}: {error}") from error


def too_long() -> str:
    """The message for a record of more than MAX_RECORD_CHARS."""
    return (
        f"a record is longer than {MAX_RECORD_CHARS:,} characters. "
        "Split it, or save it as a text file, which may have any length."
    )


def _flags_against(fields: Fields, row: Row) -> list[str]:
    """The row's keys that keep it out of training."""
    fields.note_keys(row)
    others = [name for name in row if name not in fields.names and name not in fields.classes]
    fields.flags.update(name for name in others if fold(name) in FLAGS and flag_value(row[name]) is not None)
    return [name for name in others if switches_off(name, row[name], of_row=True)]


def _completions(name: str, value: Any) -> list[Any]:
    """The completions in a field: a list is several, and a number is its text."""
    if fold(name) in LIST_NAMES and isinstance(value, str) and _LIST_AS_TEXT.match(value):
        value = from_json(value, name)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return [json.dumps(value)]
    several = isinstance(value, list) and all(isinstance(one, str | None) or is_turns(one) for one in value)
    return (value or [""]) if several else [value]


def _record(fields: Fields, row: Row) -> Document | Skip:
    """The document of a row with one completion or none, or why it has no document."""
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
    extras = _extras(fields, row)
    if fields.kind == "chat":
        packed, lack = _conversation(fields, row, extras), "conversation with no reply or a null turn"
    elif odd := (fields.extras.keys() - extras.keys()) or _late_columns(fields, row):
        raise ValueError(f"only some of the rows have {min(odd)!r}. Give it to all of them, or to none.")
    else:
        packed, lack = _pack_ids(fields.text, row[fields.text], extras), "row with no id to score"
    return Skip(lack) if packed is None else Document([packed], kind=fields.kind)


def _late_columns(fields: Fields, row: Row) -> set[str]:
    """The masks and labels that this row has, and the first rows lacked."""
    return {name for name in ID_COLUMNS[1:] if name not in fields.extras and is_numbers(row.get(name))}


def _prompt(fields: Fields, row: Row) -> bytes:
    """The prompt's text. Without a template, its filled fields are its paragraphs."""
    values = [row.get(name) for name in fields.prompt]
    if fields.template is not None:
        values = [str(value) if isinstance(value, int | float) else value for value in values]
    parts = list(map(_encoded, fields.prompt, ["" if value is None else value for value in values]))
    if fields.template is None:
        return b"\n\n".join(filter(None, parts))
    named = dict(zip(template_names(fields.template), parts, strict=True))
    return fill_template(fields.template, lambda name: named[name].decode()).encode()


def _extras(fields: Fields, row: Row) -> dict[str, Any]:
    return {part: row[name] for part, name in fields.extras.items() if row.get(name) is not None}


def _question(fields: Fields, row: Row) -> list[Turn]:
    """The turns that the row's prompt stands for."""
    if len(fields.prompt) == 1 and fields.template is None:
        return read_turns(row[fields.prompt[0]], fields.prompt[0], "user")
    return [{"role": "user", "content": _prompt(fields, row).decode()}] if fields.prompt else []


def _conversation(fields: Fields, row: Row, extras: Row) -> bytes | None:
    context = _question(fields, row)
    turns = read_turns(row[fields.text], fields.text, "assistant" if fields.prompt else None)
    if history := read_history(extras.get("history")):
        context, turns = [], [*history, *context, *turns]
    fields.note_keys(unknown_keys([*context, *turns]))
    return pack_conversation(context, turns, extras)


def _encoded(name: str, value: Any) -> bytes:
    """The UTF-8 of a field that must be a string."""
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
        raise ValueError(too_long())
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name!r} holds half of a surrogate pair, {value[error.start]!a}, "
            "which is not a character. Remove it."
        ) from error


def _pack_ids(name: str, value: Any, extras: Row) -> bytes | None:
    """A tokenized row, in transformers' or TRL's columns, as stored JSON. None if no id is scored.

    With a column that says what is scored, "edges" has the positions at which scoring goes on and off.
    """
    ids = _integers(name, value)
    columns = {key: _integers(key, column) for key, column in extras.items()}
    for key, column in columns.items():
        if len(column) != len(ids):
            raise ValueError(f"{key!r} has {len(column)} entries, and {name!r} {len(ids)}. Make them equal.")
    real = columns.pop("attention_mask", np.ones_like(ids)) != 0
    scored = real.copy()
    for key, column in columns.items():
        scored &= column != (_UNSCORED if key == "labels" else 0)
    if (columns.get("labels", ids) != ids)[scored].any():
        raise ValueError(f"'labels' differs from {name!r}. Each must be its id, unshifted, or {_UNSCORED}.")
    ids, scored = ids[real], scored[real]
    scored[:1] &= not columns  # The first id has nothing before it.
    if not scored.any():
        return None
    edges = {"edges": np.flatnonzero(np.diff(scored, prepend=False)).tolist()} if columns else {}
    return json.dumps({"ids": ids.tolist()} | edges, separators=(",", ":")).encode()


def _integers(name: str, value: Any) -> np.ndarray:
    numbers = from_json(value, name)
    if not isinstance(numbers, list) or not all(
        isinstance(n, int | float) and abs(n) < 1 << 62 and n == int(n) for n in numbers
    ):
        raise ValueError(f"{name!r} holds {str(value)[:40]}, not whole numbers. Mend or remove the row.")
    return np.array(numbers, dtype=np.int64)
