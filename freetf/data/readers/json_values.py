"""JSON files: arrays and JSON Lines, streamed a value at a time, and notebooks."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from freetf.data.config import SourceConfig
from freetf.data.names import fold
from freetf.data.readers.conversations import is_turns
from freetf.data.readers.fields import CHAT_NAMES, COMPLETION_NAMES, is_numbers, wanted_names
from freetf.data.readers.files import open_text
from freetf.data.readers.records import MAX_RECORD_CHARS, Document, Record, Skip, read_mappings, too_long
from freetf.errors import UserError

_READ_CHARS = 1 << 18
_LAYOUT_NAMES = (*CHAT_NAMES, *COMPLETION_NAMES, "output", "input_ids")  # by which a known layout can be told
_GAP = re.compile("[ \t\n\ufeff]*")  # Joining files leaves their byte order marks between the lines.


def read_json_values(path: Path, config: SourceConfig, whole: bool) -> Iterator[Record]:
    """The records of rows that follow one another, fill an array, or fill an object's only array."""
    with open_text(path, config.encoding) as file:
        unit, values, wrapper = _values(_Scanner(path, file), config)
        rows = _rows(f"{path}, {unit}", values, config)
        yield from read_mappings(str(path), unit, rows, config, wrapper, whole=whole)


def read_notebook(path: Path, encoding: str | None) -> Record:
    """A notebook as the sources of its cells, with a blank line between them, and no outputs."""
    with open_text(path, encoding) as file:
        text = file.read()
    if not text.strip():
        return Skip("empty file")
    try:
        # A source is a string, or a list of its lines.
        sources = ["".join(cell["source"]).strip("\n") for cell in json.loads(text)["cells"]]
        return Document(["\n\n".join(source for source in sources if source.strip()).encode()])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged, or is not a notebook of format 4. "
            "Save it again with Jupyter, or leave it out of data.path."
        ) from error


def _values(
    scanner: "_Scanner", config: SourceConfig
) -> tuple[str, Iterable[tuple[int, Any]], dict[str, Any]]:
    """What the rows' numbers count, the numbered rows, and the rest of their wrapper."""
    if not scanner.peek():
        return "line", [], {}
    if scanner.peek() == "[":
        return "line", scanner.array(), {}
    line, first = scanner.value()
    if scanner.peek() or (unwrapped := _unwrap(first, config)) is None:
        return "line", itertools.chain([(line, first)], scanner.sequence()), {}
    rows, keys = unwrapped
    return "row", enumerate(rows, 1), {key: value for key, value in first.items() if key not in keys}


def _rows(
    place: str, values: Iterable[tuple[int, Any]], config: SourceConfig
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The values as objects. A string is a text, and a list of turns is a conversation."""
    text_field = config.text_field or "text"
    for number, value in values:
        if isinstance(value, dict):
            yield number, value
        elif value is None or isinstance(value, str):
            yield number, {text_field: value}
        elif is_turns(value):
            yield number, {config.text_field or "messages": value}
        else:
            raise UserError(f'{place} {number}: a row is {str(value)[:40]}. Write it as {{"text": "..."}}.')


def _unwrap(value: Any, config: SourceConfig) -> tuple[list[Any], list[str]] | None:
    """The rows of {"data": [rows]} or {"text": [texts]}, and the keys that held them. None for one row."""
    if not isinstance(value, dict):
        return None
    arrays = {name: item for name, item in value.items() if isinstance(item, list)}
    wanted = wanted_names(config)
    found = [name for name in value if fold(name) in wanted]
    # A conversation's turns, or a text's ids, are no rows. A dotted name may reach into a row too.
    if any(is_turns(arrays[name]) for name in arrays if not found or name in found):
        return None
    if is_numbers(arrays.get(config.text_field or "input_ids")):
        return None
    if any(name.startswith(f"{fold(key)}.") for key in value for name in wanted if key not in arrays):
        return None
    if not found and len(arrays) == len(value):
        found = [name for name in value if fold(name) in _LAYOUT_NAMES and not _holds_objects(value[name])]
    if found:
        if any(name not in arrays or len(arrays[name]) != len(arrays[found[0]]) for name in found):
            return None
        columns = {name: array for name, array in arrays.items() if len(array) == len(arrays[found[0]])}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return rows, [*columns]
    if len(arrays) != 1:
        return None
    (rows,) = arrays.values()
    objects = _holds_objects(rows)
    # Strings beside a string may be one row's tags.
    return (rows, [*arrays]) if objects or not any(isinstance(item, str) for item in value.values()) else None


def _holds_objects(array: list[Any]) -> bool:
    return bool(array) and all(isinstance(row, dict) for row in array)


class _Scanner:
    """A stream of JSON values with their line numbers, which holds one value in memory at a time."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._decode = json.JSONDecoder().raw_decode
        self._buffer, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space; "" at the end."""
        while True:
            if gap := _GAP.match(self._buffer, self._at):
                self._advance(gap.end())
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> tuple[int, Any]:
        """The value that `peek` found the start of, and its first line."""
        line = self._line
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so an error with a whole line after it is not for want of input.
                if self._buffer.find("\n", error.pos) < 0 and self._fill():
                    continue
                reason = error.msg.removesuffix(" at").removesuffix(" starting")
                if further := self._buffer.count("\n", self._at, error.pos):
                    reason += f" on line {line + further}"
                raise self._invalid(reason) from error
            except (ValueError, RecursionError) as error:
                raise self._invalid("a number or a nesting too large") from error
            self._advance(end)
            return line, value

    def sequence(self) -> Iterator[tuple[int, Any]]:
        while self.peek():
            yield self.value()

    def array(self) -> Iterator[tuple[int, Any]]:
        self._at += 1
        while self.peek() != "]":
            yield self.value()
            if self.peek() == ",":
                self._at += 1
            elif self.peek() != "]":
                raise self._invalid("Expecting ',' or ']'")
        self._at += 1
        if self.peek():
            raise self._invalid("more follows the array; a row must be an object or a string")

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_RECORD_CHARS:
            raise UserError(f"{self._path}, line {self._line}: {too_long()}")
        more = self._file.read(min(max(_READ_CHARS, 3 * held), MAX_RECORD_CHARS + 1 - held))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _invalid(self, reason: str) -> UserError:
        return UserError(
            f"{self._path}, line {self._line}: not valid JSON ({reason}). "
            "Mend or remove the record that starts there."
        )
