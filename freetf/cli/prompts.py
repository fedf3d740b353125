"""The prompts of `freetf generate`, from a file or from standard input."""

import json
import os
import re
import stat
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from freetf.errors import UserError
from freetf.io import parse_json

if TYPE_CHECKING:
    from freetf.data.readers.conversations import Conversation

MAX_BYTES, MAX_PROMPTS = 1 << 26, 1_000_000
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\{|\[\s*\{?)\s*"')
_FORMS = 'Give one prompt a line, or JSON lines such as {"prompt": "..."} or {"messages": [...]}.'


@dataclass
class PromptRow:
    """A text to continue, or a conversation to answer. All of its `row` is repeated beside each sample."""

    content: "str | Conversation"
    row: dict[str, Any]
    place: str = ""  # for an error message

    @classmethod
    def of(cls, text: str, place: str = "") -> Self:
        return cls(text, {"prompt": text}, place)

    def arguments(self, chat: bool, system: str | None) -> tuple[Any, dict[str, Any]]:
        """The text or the messages, and what else the chat template gets.

        With `chat` a text is a user's message. `system` goes before a conversation that has none of its own.
        """
        if isinstance(self.content, str):
            if not chat:
                return self.content, {}
            template: dict[str, Any] = {"messages": [{"role": "user", "content": self.content}]}
        else:
            template = dict(self.content)
        messages = template.pop("messages")
        if system is not None and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": system}, *messages]
        return messages, template


def is_piped() -> bool:
    """Whether standard input is a pipe or a file, as opposed to a terminal, /dev/null or nothing."""
    try:
        return not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    except (AttributeError, OSError, ValueError):  # it is closed, or a program has replaced it
        return False


def read_prompts(name: str) -> list[PromptRow]:
    """The prompts in the file `name`, or in standard input for "-"."""
    where, suffix = "standard input" if name == "-" else name, Path(name).suffix.lower()
    if suffix in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise UserError(f"{name} is a table, which --prompts does not read. {_FORMS}")
    text = _read_text(name, where)
    if text.count("\n") > MAX_PROMPTS:
        raise UserError(f"{where} has more than {MAX_PROMPTS:,} lines: split it.")
    lines = [(f"{where}, line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not (suffix in _JSON_SUFFIXES or (suffix != ".txt" and _JSON_START.match(text))):
        return [PromptRow.of(line, place) for place, line in lines]
    if text.lstrip().startswith("[") or (lines and lines[0][1].strip() == "{"):  # one value on many lines
        whole = _parse_json(where, text)
        rows = whole if isinstance(whole, list) else [whole]
        return [_prompt_row(f"{where}, row {number}", row) for number, row in enumerate(rows, 1)]
    return [_prompt_row(place, _parse_json(place, line)) for place, line in lines]


def _read_text(name: str, where: str) -> str:
    try:
        source = sys.stdin.fileno() if name == "-" else Path(name).expanduser()
        with open(source, "rb", closefd=name != "-") as file:
            data = file.read(MAX_BYTES + 1)
    except (AttributeError, OSError) as error:
        reason = getattr(error, "strerror", None) or "it is closed"
        raise UserError(
            f"cannot read {where}: {reason}. Give --prompts a file, or --prompt a text."
        ) from error
    if len(data) > MAX_BYTES:
        raise UserError(f"{where} has more than {MAX_BYTES >> 20} MB of prompts: split it.")
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, 16 or 32, with or without a mark
    except UnicodeError as error:
        raise UserError(f"{where} is not UTF-8 text: save it as that.") from error
    # Joining files leaves their byte order marks at the start of a line.
    return re.sub("(?:\r\n?|\n)\ufeff?", "\n", text)


def _parse_json(place: str, text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        reason = error if "\n" in text else getattr(error, "msg", error)  # json counts from its own line 1
        raise UserError(
            f"{place} is not valid JSON ({reason}). Mend it, or give plain lines as .txt."
        ) from error


def _prompt_row(place: str, row: Any) -> PromptRow:
    row = {"prompt": row} if isinstance(row, str) else row
    if not isinstance(row, dict):
        raise UserError(f"{place} is {row!r:.40}. {_FORMS}")
    from freetf.data.readers.records import read_prompt  # its package loads the other readers

    return PromptRow(read_prompt(row, place), row, place)
