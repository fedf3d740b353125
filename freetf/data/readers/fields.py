"""Which fields of a table are read, and the check that a guess leaves no text behind."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from freetf.data.config import SourceConfig
from freetf.data.names import fold, template_names
from freetf.data.readers.conversations import is_reply, is_turns, looks_like_flag, truth
from freetf.data.readers.token_ids import SCORE_COLUMNS, is_ids, is_numbers
from freetf.errors import UserError

USUAL_NAMES = ("text", "content", "body", "document", "article", "story")
CHAT_NAMES = ("messages", "conversations", "conversation")
LIST_NAMES = ("completions", "references")  # several replies to one prompt
COMPLETION_NAMES = ("completion", *LIST_NAMES)
_ANSWER_NAMES = (*COMPLETION_NAMES, "output", "answer", "answers", "response", "reply", "solution")
ID_COLUMNS = ("input_ids", "attention_mask", *SCORE_COLUMNS)
# What a row may hold beside its turns or its ids. Each is looked for under these names.
_BESIDE: dict[str, dict[str, tuple[str, ...]]] = {
    "chat": {
        "system": ("system", "system_prompt"),
        "tools": ("tools",),
        "variables": ("chat_template_kwargs",),
    },
    "ids": {name: (name,) for name in ID_COLUMNS[1:]},
}
_CHARS_PER_ID = 4
_CURE = (
    "Set data.text_field (or data.prompt_field and data.completion_field), "
    "or leave this file out of data.path."
)
_MAX_NAMES = 256  # A file may use its keys as data.
_LONGEST_LABEL = 256
_LETTER = re.compile("[A-Za-z]")


class GuessError(UserError):
    """The field that freetf would take is not clearly the file's text."""

    usual_name: str | None = None


def is_usual(name: str) -> bool:
    return fold(name) in USUAL_NAMES


def named_fields(config: SourceConfig) -> list[str]:
    """Every name that the config may mean, a prompt's list both whole and in its parts."""
    names = [config.text_field, config.prompt_field, config.completion_field]
    names += (config.prompt_field or "").split(",") + template_names(config.prompt_template or "")
    return [name for name in dict.fromkeys(names) if name]


def wanted_names(config: SourceConfig) -> set[str]:
    """The folded names by which a header, or an object of columns, can be told."""
    return {fold(name) for name in named_fields(config) or USUAL_NAMES}


def matters_in_any_type(name: str) -> bool:
    """Whether a column of this name is read even if it holds no text."""
    return fold(name) in (*COMPLETION_NAMES, "output", *_BESIDE["chat"]["variables"]) or looks_like_flag(name)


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
    kind: str = "text"  # of its documents: text, pair, chat, ids, or labelled (ids that are not all scored)
    template: str | None = None  # of the prompt; `prompt` has the fields that it names, in order
    beside: dict[str, str] = field(default_factory=dict)  # the field of each of _BESIDE, should a row have it
    filled: set[str] = field(default_factory=set)  # those of `beside` that some row has filled
    implied_rows: int = 0  # in which `implied` is filled
    read: int = 0  # characters
    unread: Counter[str] = field(default_factory=Counter)
    rivals: set[str] = field(default_factory=set)  # other fields with strings, tags aside
    turns: set[str] = field(default_factory=set)  # those of them that hold lists of objects
    keys: set[str] = field(default_factory=set)  # of the rows that have a reply, and unknown ones of turns
    flags: set[str] = field(default_factory=set)  # those of `keys` that have said whether to train on a row
    classes: set[str] = field(default_factory=set)  # labels that are no flags

    @cached_property
    def names(self) -> list[str]:
        return [*self.prompt, self.text, *self.beside.values()]

    def describe(self) -> str:
        prompt = [name for name in self.prompt if name != self.implied or self.implied_rows]
        word = {"text": "text", "chat": "conversation"}.get(self.kind, "ids")
        used = [f"prompt {listed(prompt)}"] if prompt else []
        used.append(f"{'completion' if prompt else word} {listed([self.text])}")
        used += [f"with {listed(sorted(self.filled))}"] if self.filled else []
        return "; ".join(used)

    def count(self, row: Iterable[tuple[str, Any]]) -> None:
        for name, value in row:
            if name in self.names:
                self.read += _read_size(value)
                self.implied_rows += name == self.implied and bool(value)
                if self.beside and value and name in self.beside.values():
                    self.filled.add(name)
            elif value and isinstance(value, str | list | dict):
                self.leave_unread(name, value)
                if name not in self.rivals and len(self.rivals) < _MAX_NAMES and _is_rival(value):
                    self.rivals.add(name)
                    if isinstance(value, list) and isinstance(value[0], dict):
                        self.turns.add(name)

    def require_plain(self, row: Mapping[str, Any]) -> None:
        """A ValueError if the first rows passed for plain pairs, and this one is a conversation."""
        if self.kind == "pair" and self.guessed:
            for name in row:
                if any(fold(name) in usual for usual in _BESIDE["chat"].values()) and row[name]:
                    raise ValueError(
                        f"{name!r} would be lost, as the first rows lack it and were taken for plain pairs. "
                        "Move a row that has it to the top, or remove it."
                    )

    def note_keys(self, names: Iterable[str]) -> None:
        if len(self.keys) < _MAX_NAMES:
            self.keys.update(names)

    def unused_keys(self) -> list[str]:
        return sorted(self.keys - {*self.names, *self.beside.values(), *self.unread, *self.flags})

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
        elif self.rivals and self.kind == "text" and not is_usual(self.text):
            problem = f"could have its text in any of {listed([self.text, *sorted(self.rivals)])}"
        else:
            return None
        return f"{self.where} {problem}. {_nested_cure(self.turns)}{_CURE}"

    def is_plausible(self) -> bool:
        """Whether a run that has begun on this field may have meant it, in spite of an objection."""
        if self.kind != "text":
            return False
        outdone = self.turns or self.unread.total() > self.read or any(map(is_usual, self.rivals))
        return is_usual(self.text) or not outdone


def _nested_cure(names: Collection[str]) -> str:
    if not names:
        return ""
    return (
        f"Nested text, as in {listed(sorted(names))}, is named with dots, such as doc.text. "
        "A conversation's turns need 'role' and 'content', or 'from' and 'value'. "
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


def _read_size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    return _CHARS_PER_ID * len(value) if is_ids(value) else _text_size(value)


def _is_rival(value: Any) -> bool:
    tags = isinstance(value, list) and all(isinstance(tag, str) and not is_text(tag) for tag in value)
    return not tags and any(string for string, _ in _strings(value))


def choose_fields(
    where: str,
    names: Collection[str],
    textual: Collection[str],
    config: SourceConfig,
    preview: Sequence[Mapping[str, Any]],
    nested: Collection[str] = (),
) -> Fields:
    """Out of `names`, of which `textual` may hold strings, and `nested` hold strings deeper down."""
    table = _Table(where, names, preview)
    if config.completion_field is not None:
        return table.named_pair(config.prompt_field, config.prompt_template, config.completion_field)
    if config.text_field is not None:
        return table.fields(table.find(config.text_field), [], guessed=False)
    found = [name for name in names if is_usual(name)]
    if not found and (known := table.known_layout()):
        return known
    if len(found := found or list(textual)) == 1:
        answers = [name for name in table.answers() if name not in found]
        if answers and not is_usual(found[0]):
            raise GuessError(f"{where} would lose {listed(answers)} if only {found[0]!r} were read. {_CURE}")
        return table.fields(found[0], [], guessed=True)
    if found:
        problem = f"could have its text in any of {listed([*found, *nested])}"
    else:
        problem = f"has no text among {listed(names)}"
    raise GuessError(f"{where} {problem}. {_nested_cure(nested)}{_CURE}")


def prompt_fields(row: Mapping[str, Any]) -> Fields:
    """The fields of one row that awaits its reply: a conversation, a prompt or an Alpaca task."""
    table = _Table("the row", [name for name, value in row.items() if value is not None], [row])
    usual = [name for wanted in (*CHAT_NAMES, "prompt") for name in table.matches(wanted)]
    if not usual and table.matches("instruction"):
        return table.alpaca("")
    if len(found := usual or [name for name in table.names if is_turns(row[name])]) != 1:
        raise ValueError(f"the row needs one of prompt, messages and instruction, and has {listed(row)}.")
    return table.fields("", found, guessed=True, chat=True)


@dataclass
class _Table:
    """A file's field names, and its first rows, which show what each field holds."""

    where: str
    names: Collection[str]
    preview: Sequence[Mapping[str, Any]]

    def matches(self, wanted: str) -> list[str]:
        exact = [name for name in self.names if name == wanted]
        return exact or [name for name in self.names if fold(name) == fold(wanted)]

    def find(self, wanted: str) -> str:
        if len(found := self.matches(wanted)) != 1:
            raise UserError(
                f"{self.where} has {'several fields' if found else 'no field'} called {wanted!r}. Its fields "
                f"are {listed(self.names)}. Name one of those, or leave this file out of data.path."
            )
        return found[0]

    def first(self, *wanted: str) -> str:
        """The first of these that it has. A row further down may still have `wanted[0]`."""
        return next((name for one in wanted for name in self.matches(one)), wanted[0])

    def answers(self) -> list[str]:
        return [name for name in self.names if fold(name) in _ANSWER_NAMES]

    def values(self, name: str) -> list[Any]:
        return [row[name] for row in self.preview if row.get(name)]

    def holds(self, name: str, test: Callable[[Any], bool]) -> bool:
        """One such value decides, so that a faulty row is named later. But a text may look like JSON."""
        values = self.values(name)
        if fold(name) in (*CHAT_NAMES, *ID_COLUMNS):
            return any(map(test, values))
        lists = [value for value in values if not isinstance(value, str)]
        return any(map(test, lists)) if lists else bool(values) and all(map(test, values))

    def fields(self, text: str, prompt: list[str], guessed: bool, chat: bool = False, **more: Any) -> Fields:
        kind = "pair" if prompt else "text"
        replies = bool(prompt) and self.holds(text, _has_replies)
        if chat or replies or any(self.holds(name, is_turns) for name in [*prompt, text]):
            kind = "chat"
        elif not prompt and (
            self.holds(text, is_numbers)
            if fold(text) in ID_COLUMNS
            else self.holds(text, is_ids) and self.holds(text, _is_list)
        ):
            kind = "ids"
        beside = {part: self.first(*usual) for part, usual in _BESIDE.get(kind, {}).items()}
        beside = {part: name for part, name in beside.items() if name not in (text, *prompt)}
        if kind == "ids":  # A single label belongs to a task of classification.
            beside = {part: name for part, name in beside.items() if self.holds(name, is_numbers)}
            kind = "labelled" if beside.keys() & set(SCORE_COLUMNS) else kind
        fields = Fields(self.where, text, prompt, guessed, kind=kind, beside=beside, **more)
        if kind in ("pair", "chat"):
            fields.note_keys(self.names)
            fields.classes = {name for name in self.names if self._is_class(name)}
        return fields

    def _is_class(self, name: str) -> bool:
        """Whether a label numbers more than two classes, so that its 0 is no flag."""
        values = self.values(name) if "label" in fold(name) else []
        return any(str(value).isdigit() and truth(value) is None for value in values)

    def named_pair(self, asked: str | None, template: str | None, completion: str) -> Fields:
        if asked is None:
            prompt = [self.find(name) for name in template_names(template or "")]
            return self.fields(self.find(completion), prompt, guessed=False, template=template)
        parts = [asked] if self.matches(asked) else [part for part in asked.split(",") if part] or [asked]
        prompt, text = [self.find(part) for part in parts], self.find(completion)
        # In Alpaca's layout the instruction is often only half of the question.
        if fold(asked) == "instruction" and fold(text) != "input":
            implied = self.first("input")
            return self.fields(text, [*prompt, implied], guessed=False, implied=implied)
        return self.fields(text, prompt, guessed=False)

    def alpaca(self, output: str) -> Fields:
        prompt = [self.first("instruction"), self.first("input")]
        fields = self.fields(output, prompt, guessed=True, chat=True, implied=prompt[1])
        fields.beside["history"] = self.first("history")
        return fields

    def known_layout(self) -> Fields | None:
        """Conversations, TRL's pairs, Alpaca's tasks or transformers' ids."""
        turns = [name for name in self.names if self.holds(name, is_turns)]
        if len(usual := [name for name in turns if fold(name) in CHAT_NAMES]) == 1:
            return self.fields(usual[0], [], guessed=True)
        prompt, completion, instruction, output = (
            name if name in self.names else ""
            for name in (
                self.first("prompt"),
                self.first(*COMPLETION_NAMES),
                self.first("instruction"),
                self.first("output"),
            )
        )
        if fold(completion) in LIST_NAMES and self.answers() != [completion]:  # They may be what it cites.
            completion = ""
        if prompt and completion:  # Only a conversation has a place for a system text or tools.
            chat = any(self.values(self.first(*usual)) for usual in _BESIDE["chat"].values())
            return self.fields(completion, [prompt], guessed=True, chat=chat)
        if len(turns) == 1 and fold(turns[0]) not in ("prompt", "history", "rejected"):
            return self.fields(turns[0], [], guessed=True)
        if instruction and output:
            return self.alpaca(output)
        texts = {
            n for n in self.names for value in self.values(n) if isinstance(value, str) and is_text(value)
        }
        if self.holds(ids := self.first("input_ids"), is_numbers) and len(texts - set(ID_COLUMNS)) != 1:
            return self.fields(ids, [], guessed=True)
        return None


def _has_replies(value: Any) -> bool:
    return is_reply(value) or (isinstance(value, list) and any(map(is_turns, value)))


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def holds_nested_text(value: Any) -> bool:
    return not isinstance(value, str) and _is_rival(value)
