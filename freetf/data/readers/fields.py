"""Which fields of a table are read, and the check that a guess leaves no text behind."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from freetf.data.config import SourceConfig
from freetf.errors import UserError

USUAL_NAMES = ("text", "content", "body", "document", "article", "story")
_CURE = (
    "Set data.text_field (or data.prompt_field and data.completion_field), "
    "or leave this file out of data.path."
)
_MAX_NAMES = 256  # A file may use its keys as data.
_LONGEST_LABEL = 256
_LETTER = re.compile("[A-Za-z]")


class GuessError(UserError):
    """The field that freetf would take is not clearly the file's text."""


def fold(name: str) -> str:
    """A field's name without the differences that people do not see or mean."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def is_usual(name: str) -> bool:
    return fold(name) in USUAL_NAMES


def named_fields(config: SourceConfig) -> list[str]:
    """[], [text] or [prompt, completion]."""
    names = config.text_field, config.prompt_field, config.completion_field
    return [name for name in names if name is not None]


def wanted_names(config: SourceConfig) -> set[str]:
    """The folded names by which a header, or an object of columns, can be told."""
    return {fold(name) for name in named_fields(config) or USUAL_NAMES}


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in itertools.islice(names, 12)) or "no fields"


@dataclass
class Fields:
    """The fields that one file is read by, and a running count of the text in them and beside them."""

    where: str
    text: str
    prompt: list[str]  # empty without pairs
    guessed: bool
    implied: str | None = None  # the one of `prompt` that the user did not name
    implied_rows: int = 0  # in which it is filled
    read: int = 0  # characters
    unread: Counter[str] = field(default_factory=Counter)
    rivals: set[str] = field(default_factory=set)  # other fields with strings, tags aside
    turns: set[str] = field(default_factory=set)  # those of them that hold lists of objects

    @property
    def names(self) -> list[str]:
        return [*self.prompt, self.text]

    def count(self, row: Iterable[tuple[str, Any]]) -> None:
        for name, value in row:
            if name == self.text or name in self.prompt:
                self.read += len(value) if isinstance(value, str) else 0
                self.implied_rows += name == self.implied and bool(value)
            elif value and isinstance(value, str | list | dict):
                self.leave_unread(name, value)
                if name not in self.rivals and len(self.rivals) < _MAX_NAMES and _is_rival(value):
                    self.rivals.add(name)
                    if isinstance(value, list) and isinstance(value[0], dict):
                        self.turns.add(name)

    def leave_unread(self, name: str, value: Any) -> None:
        if size := _text_size(value):
            self.unread[name if name in self.unread or len(self.unread) < _MAX_NAMES else "..."] += size

    def objection(self) -> str | None:
        """Why the rows so far do not bear the guess out, with the cure."""
        others = [name for name, _ in self.unread.most_common()]
        if not self.guessed:
            return None
        if self.unread.total() > self.read:
            share = self.unread.total() / (self.unread.total() + self.read)
            problem = f"has {share:.0%} of its text in {listed(others)}, and not in {listed([self.text])}"
        elif self.rivals and not is_usual(self.text):
            problem = f"could have its text in any of {listed([self.text, *sorted(self.rivals)])}"
        else:
            return None
        return f"{self.where} {problem}. {_nested_cure(self.turns)}{_CURE}"

    def is_plausible(self) -> bool:
        """Whether a run that has begun on this field may have meant it, in spite of an objection."""
        outdone = self.turns or self.unread.total() > self.read or any(map(is_usual, self.rivals))
        return is_usual(self.text) or not outdone


def _nested_cure(names: Collection[str]) -> str:
    if not names:
        return ""
    return (
        f"A conversation or other nested text, as in {listed(sorted(names))}, cannot be read: "
        "save each row as one string, or as a prompt and a completion. "
    )


def is_text(value: str) -> bool:
    """False for a label: an id, a URL, a date, or any other single word of ASCII."""
    if len(value) > _LONGEST_LABEL or not value.isascii():
        return True
    return len(value.split(None, 1)) > 1 and bool(_LETTER.search(value))


def _strings(value: Any) -> Iterable[tuple[str, bool]]:
    """The strings at any depth, and whether each lies within a list."""
    pending = [(value, False)]
    while pending:
        item, in_list = pending.pop()
        if isinstance(item, str):
            yield item, in_list
        elif isinstance(item, dict):
            pending += [(inner, in_list) for inner in item.values()]
        elif isinstance(item, list):
            pending += [(inner, True) for inner in item if isinstance(inner, str | list | dict)]


def _text_size(value: Any) -> int:
    """Characters. Single words count within a list, where they may add up to a text."""
    if isinstance(value, str):
        return len(value) * is_text(value)
    return sum(len(string) for string, in_list in _strings(value) if in_list or is_text(string))


def _is_rival(value: Any) -> bool:
    tags = isinstance(value, list) and all(isinstance(tag, str) and not is_text(tag) for tag in value)
    return not tags and any(string for string, _ in _strings(value))


def choose_fields(
    where: str,
    names: Collection[str],
    textual: Collection[str],
    config: SourceConfig,
    nested: Collection[str] = (),
) -> Fields:
    """Out of `names`, of which `textual` may hold strings, and `nested` hold strings deeper down."""

    def matches(wanted: str) -> list[str]:
        return [name for name in names if name == wanted] or [n for n in names if fold(n) == fold(wanted)]

    def find(wanted: str) -> str:
        if len(found := matches(wanted)) != 1:
            raise UserError(
                f"{where} has {'several fields' if found else 'no field'} called {wanted!r}. Its fields "
                f"are {listed(names)}. Name one of those, or leave this file out of data.path."
            )
        return found[0]

    if (asked := config.prompt_field) is not None and config.completion_field is not None:
        parts = [asked] if matches(asked) else [part for part in asked.split(",") if part] or [asked]
        prompt, text = [find(part) for part in parts], find(config.completion_field)
        # In Alpaca's layout the instruction is often only half of the question.
        if fold(asked) == "instruction" and fold(text) != "input":
            implied = next(iter(matches("input")), "input")
            return Fields(where, text, [*prompt, implied], guessed=False, implied=implied)
        return Fields(where, text, prompt, guessed=False)
    if config.text_field is not None:
        return Fields(where, find(config.text_field), [], guessed=False)
    found = [name for name in names if is_usual(name)] or list(textual)
    if len(found) == 1:
        return Fields(where, found[0], [], guessed=True)
    if found:
        problem = f"could have its text in any of {listed([*found, *nested])}"
    else:
        problem = f"has no text among {listed(names)}"
    raise GuessError(f"{where} {problem}. {_nested_cure(nested)}{_CURE}")


def holds_nested_text(value: Any) -> bool:
    return not isinstance(value, str) and _is_rival(value)
