"""The prompts of `freetf generate`, from a file or from standard input."""

import json
import os
import re
import select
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
class Prompt:
    """A text to continue, or a conversation to answer. All of its `row` is repeated beside each sample."""

    content: "str | Conversation"
    row: dict[str, Any]
    place: str = ""  # for an error message

    @classmethod
    def of(cls, text: str, place: str = "") -> Self:
        return cls(text, {"prompt": text}, place)

    def asked(self, chat: bool, system: str | None) -> "str | Conversation":
        """The content, as a user's message if `chat`, and behind `system` unless it has its own."""
        content = self.content
        if isinstance(content, str):
            if not chat:
                return content
            content = {"messages": [{"role": "user", "content": content}]}
        if system is None or content["messages"][0]["role"] in ("system", "developer"):
            return content
        return content | {"messages": [{"role": "system", "content": system}, *content["messages"]]}


def stdin_state() -> str:
    """One of "terminal", "ready", "silent" (a pipe that nobody has written to yet) and "none"."""
    try:
        mode = os.fstat(descriptor := sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):  # it is closed, or a program has replaced it
        return "none"
    if os.isatty(descriptor):
        return "terminal"
    if stat.S_ISREG(mode):  # one that is partly read belongs to the caller, as in a `while read` loop
        return "none" if os.lseek(descriptor, 0, os.SEEK_CUR) else "ready"
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        return "ready" if select.select([descriptor], [], [], 0)[0] else "silent"
    return "none"


def read_prompts(name: str) -> list[Prompt]:
    """From the file `name`, or from standard input for "-"."""
    where, suffix = "standard input" if name == "-" else name, Path(name).suffix.lower()
    if suffix in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise UserError(f"{name} is a table, which --prompts does not read. {_FORMS}")
    text = _read_text(name, where)
    if text.count("\n") > MAX_PROMPTS:
        raise UserError(f"{where} has more than {MAX_PROMPTS:,} lines: split it.")
    lines = [(f"{where}, line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not (suffix in _JSON_SUFFIXES or (suffix != ".txt" and _JSON_START.match(text))):
        return [Prompt.of(line, place) for place, line in lines]
    if text.lstrip().startswith("[") or (lines and lines[0][1].strip() == "{"):  # one value on many lines
        whole = _parse(where, text)
        rows = whole if isinstance(whole, list) else [whole]
        return [_checked(f"{where}, row {number}", row) for number, row in enumerate(rows, 1)]
    return [_checked(place, _parse(place, line)) for place, line in lines]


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


def _parse(place: str, text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        reason = error if "\n" in text else getattr(error, "msg", error)  # json counts from its own line 1
        raise UserError(
            f"{place} is not valid JSON ({reason}). Mend it, or give plain lines as .txt."
        ) from error


def _checked(place: str, row: Any) -> Prompt:
    row = {"prompt": row} if isinstance(row, str) else row
    if not isinstance(row, dict):
        raise UserError(f"{place} is {row!r:.40}. {_FORMS}")
    from freetf.data.readers.records import read_prompt  # its package loads the other readers

    return Prompt(read_prompt(row, place), row, place)
