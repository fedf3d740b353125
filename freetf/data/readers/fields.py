"""Which fields of a table are read: those that the user names, or those of a known layout."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from freetf.data.config import SourceConfig
from freetf.data.names import ID_COLUMNS, SCORE_COLUMNS, fold, template_names
from freetf.data.readers.conversations import flag_value, is_reply, is_turns, looks_like_flag
from freetf.errors import UserError

Row = Mapping[str, Any]

TEXT_NAMES = ("text", "content", "body", "document", "article", "story")
CHAT_NAMES = ("messages", "conversations", "conversation")
LIST_NAMES = ("completions", "references")  # several replies to one prompt
COMPLETION_NAMES = ("completion", *LIST_NAMES)
_ANSWER_NAMES = (*COMPLETION_NAMES, "output", "answer", "answers", "response", "reply", "solution")
# What a row may hold beside its turns or its ids, and the names under which each is looked for.
_EXTRAS: dict[str, dict[str, tuple[str, ...]]] = {
    "chat": {
        "system": ("system", "system_prompt"),
        "tools": ("tools",),
        "variables": ("chat_template_kwargs",),
    },
    "ids": {name: (name,) for name in ID_COLUMNS[1:]},
}
_CHAT_EXTRA_NAMES = {name for names in _EXTRAS["chat"].values() for name in names}
_MAX_NAMES = 256  # A file may use its keys as data.
_LONGEST_LABEL = 256
_LETTER = re.compile("[A-Za-z]")
_NUMBERS_AS_TEXT = re.compile(r"\s*\[\s*(-?\d|true|false|null|nan)", re.IGNORECASE)


class GuessError(UserError):
    """The user has named no field, and it is not clear which one holds the text."""

    usual_name: str | None = None  # the field of TEXT_NAMES that was refused, if it was one


class MissingFieldError(UserError):
    """A field that the user has named is not in the file, or not once."""


@dataclass
class Fields:
    """The fields that one file is read by, and the names of the others that its rows have shown so far."""

    where: str  # the file, for messages
    text: str  # the field of the text, the completion, the turns or the ids
    prompt: list[str]  # empty without pairs
    guessed: bool  # False if the user named the fields
    kind: str = "text"  # of its documents: text, pair, chat, ids, or labelled (ids that are not all scored)
    implied: str | None = None  # the one of `prompt` that the user did not name
    template: str | None = None  # of the prompt; `prompt` has the fields that it names, in order
    extras: dict[str, str] = field(default_factory=dict)  # the field of each of _EXTRAS, should a row have it
    classes: set[str] = field(default_factory=set)  # label fields that number classes, and so are no flags
    filled: set[str] = field(default_factory=set)  # the fields that are read, once some row has filled them
    read: int = 0  # characters
    unread: Counter[str] = field(default_factory=Counter)  # the characters of text in each other field
    rivals: dict[str, Any] = field(default_factory=dict)  # a value of each field that may refute the guess
    keys: set[str] = field(default_factory=set)  # of the rows that have a reply, and unknown ones of turns
    flags: set[str] = field(default_factory=set)  # those of `keys` that have said whether to train on a row

    @cached_property
    def names(self) -> list[str]:
        """Every field that is read."""
        return [*self.prompt, self.text, *self.extras.values()]

    def describe(self) -> str:
        """The fields that were read, in the summary's words."""
        prompt = [name for name in self.prompt if name != self.implied or name in self.filled]
        word = "completion" if prompt else {"text": "text", "chat": "conversation"}.get(self.kind, "ids")
        parts = {"prompt": prompt, word: [self.text], "with": sorted(self.filled & {*self.extras.values()})}
        return "; ".join(f"{word} {listed(names)}" for word, names in parts.items() if names)

    def unused_keys(self) -> list[str]:
        """The keys beside a reply, or within a turn, that freetf does not know."""
        return sorted(self.keys - {*self.names, *self.unread, *self.flags})

    def note_keys(self, names: Iterable[str]) -> None:
        if len(self.keys) < _MAX_NAMES:
            self.keys.update(names)

    def note_row(self, row: Iterable[tuple[str, Any]]) -> None:
        """Notes which fields a row fills."""
        for name, value in row:
            if name in self.names:
                if value:
                    self.filled.add(name)
                    self.read += len(value) if isinstance(value, str) else _text_size(value)
            else:
                self.note_unread(name, value)
                if self._is_only_string and len(self.rivals) < _MAX_NAMES and _has_strings(value):
                    self.rivals[name] = value

    def note_unread(self, name: str, value: Any) -> None:
        if size := _text_size(value):
            name = name if name in self.unread or len(self.unread) < _MAX_NAMES else "..."
            self.unread[name] += size
            self.rivals[name] = value

    def check_guess(self) -> None:
        """Raises GuessError if, in the rows so far, another field outweighs or rivals the guessed one."""
        if self.guessed and self.unread.total() > self.read and self.kind not in ("ids", "labelled"):
            problem = f"has most of its text in {listed(self.unread)}, and not in {listed([self.text])}"
            error = _ask_for_key(self.where, problem, [self.rivals])
            error.usual_name = self.text if fold(self.text) in TEXT_NAMES else None
            raise error
        if self._is_only_string and (rivals := [name for name, x in self.rivals.items() if _has_strings(x)]):
            problem = f"could have its text in any of {listed([self.text, *rivals])}"
            raise _ask_for_key(self.where, problem, [self.rivals])

    def require_plain(self, row: Row) -> None:
        """Raises a ValueError if the first rows passed for plain pairs, and this one is a conversation."""
        if self.kind == "pair" and self.guessed:
            for name in row:
                if fold(name) in _CHAT_EXTRA_NAMES and row[name]:
                    raise ValueError(
                        f"{name!r} would be lost, as the first rows lack it and were taken for plain pairs. "
                        "Move a row that has it to the top, or remove it."
                    )

    @cached_property
    def _is_only_string(self) -> bool:
        """Whether `text` was taken for no better reason than that no other field held strings."""
        return self.guessed and self.kind == "text" and fold(self.text) not in TEXT_NAMES


def choose_fields(
    where: str,
    names: Collection[str],
    strings: Collection[str],
    config: SourceConfig,
    preview: Sequence[Row],
    wrapper: Row | None = None,
) -> Fields:
    """The fields to read of a table with these `names`, of which `strings` hold strings.

    `preview` has the table's first rows, and `wrapper` what its file holds beside the rows.
    """
    table, wrapper = _Table(where, names, preview), wrapper or {}
    if config.completion_field is not None:
        fields = table.named_pair(config.prompt_field, config.prompt_template, config.completion_field)
    elif config.text_field is not None:
        fields = table.fields(table.find(config.text_field), [], guessed=False)
    else:
        fields = table.guess(strings)
    for name, value in wrapper.items():
        fields.note_unread(name, value)
    return fields


def prompt_fields(row: Row) -> Fields:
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
    preview: Sequence[Row]

    def guess(self, strings: Collection[str]) -> Fields:
        """The field with a usual name, or else a known layout, or else the only one of `strings`."""
        usual = [name for name in self.names if fold(name) in TEXT_NAMES]
        if not usual and (known := self.known_layout()):
            return known
        if not (found := usual or list(strings)):
            problem = f"has no text among {listed(self.names)}"
        elif len(found) > 1:
            problem = f"could have its text in any of {listed(found)}"
        elif not usual and (answers := [name for name in self.answers() if name not in found]):
            problem = f"would lose {listed(answers)} if only {found[0]!r} were read"
        else:
            return self.fields(found[0], [], guessed=True)
        raise _ask_for_key(self.where, problem, self.preview)

    def known_layout(self) -> Fields | None:
        """The fields of conversations, TRL's pairs, Alpaca's tasks or transformers' ids."""
        turns = [name for name in self.names if self.holds(name, is_turns)]
        if len(usual := [name for name in turns if fold(name) in CHAT_NAMES]) == 1:
            return self.fields(usual[0], [], guessed=True)
        prompt, completion = self.first("prompt"), self.first(*COMPLETION_NAMES)
        cited = fold(completion) in LIST_NAMES and self.answers() != [completion]  # an answer's references
        if prompt in self.names and completion in self.names and not cited:
            # Only a conversation has a place for a system text or tools.
            chat = any(self.values(self.first(*names)) for names in _EXTRAS["chat"].values())
            return self.fields(completion, [prompt], guessed=True, chat=chat)
        if len(turns) == 1 and fold(turns[0]) not in ("prompt", "history", "rejected"):
            return self.fields(turns[0], [], guessed=True)
        if self.matches("instruction") and self.matches("output"):
            return self.alpaca(self.first("output"))
        texts = {n for n in self.names if any(isinstance(v, str) and is_text(v) for v in self.values(n))}
        if self.holds(ids := self.first("input_ids"), is_numbers) and len(texts - set(ID_COLUMNS)) != 1:
            return self.fields(ids, [], guessed=True)
        return None

    def named_pair(self, asked: str | None, template: str | None, completion: str) -> Fields:
        """The fields of `data.prompt_field` or `data.prompt_template`, and `data.completion_field`."""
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
        fields.extras["history"] = self.first("history")
        return fields

    def fields(self, text: str, prompt: list[str], guessed: bool, chat: bool = False, **more: Any) -> Fields:
        """These fields, with the kind of documents that their values make, and the extras of that kind."""
        kind = "pair" if prompt else "text"
        replies = bool(prompt) and self.holds(text, _has_replies)
        if chat or replies or any(self.holds(name, is_turns) for name in [*prompt, text]):
            kind = "chat"
        elif not prompt and self._holds_ids(text):
            kind = "ids"
        extras = {part: self.first(*names) for part, names in _EXTRAS.get(kind, {}).items()}
        extras = {part: name for part, name in extras.items() if name not in (text, *prompt)}
        if kind == "ids":  # A single label belongs to a task of classification.
            extras = {part: name for part, name in extras.items() if self.holds(name, is_numbers)}
            kind = "labelled" if extras.keys() & set(SCORE_COLUMNS) else kind
        fields = Fields(self.where, text, prompt, guessed, kind, extras=extras, **more)
        if kind in ("pair", "chat"):
            fields.note_keys(self.names)
            fields.classes = {name for name in self.names if self._is_class(name)}
        return fields

    def matches(self, wanted: str) -> list[str]:
        exact = [name for name in self.names if name == wanted]
        return exact or [name for name in self.names if fold(name) == fold(wanted)]

    def find(self, wanted: str) -> str:
        if len(found := self.matches(wanted)) != 1:
            raise MissingFieldError(
                f"{self.where} has {'several fields' if found else 'no field'} called {wanted!r}. Its fields "
                f"are {listed(self.names)}. Name one of those, or leave this file out of data.path."
            )
        return found[0]

    def first(self, *wanted: str) -> str:
        """The first of these names that the table has; or `wanted[0]`, which a later row may have."""
        return next((name for one in wanted for name in self.matches(one)), wanted[0])

    def answers(self) -> list[str]:
        return [name for name in self.names if fold(name) in _ANSWER_NAMES]

    def values(self, name: str) -> list[Any]:
        return [row[name] for row in self.preview if row.get(name)]

    def holds(self, name: str, test: Callable[[Any], bool]) -> bool:
        """Whether the field holds values that pass `test`.

        One such value decides, so that a faulty row is named later. But all strings must pass, since a text
        may look like JSON.
        """
        values = self.values(name)
        if fold(name) in (*CHAT_NAMES, *ID_COLUMNS):
            return any(map(test, values))
        lists = [value for value in values if not isinstance(value, str)]
        return any(map(test, lists)) if lists else bool(values) and all(map(test, values))

    def _holds_ids(self, name: str) -> bool:
        if fold(name) in ID_COLUMNS:
            return self.holds(name, is_numbers)
        return self.holds(name, lambda value: isinstance(value, list) and type(value[0]) is int)

    def _is_class(self, name: str) -> bool:
        """Whether a label numbers more than two classes, so that its 0 is no flag."""
        values = self.values(name) if "label" in fold(name) else []
        return any(str(value).isdigit() and flag_value(value) is None for value in values)


def _ask_for_key(where: str, problem: str, rows: Sequence[Row]) -> GuessError:
    """The error for a `problem`, with a hint on nested text if the `rows` have any."""
    items = [item for row in rows for item in row.items()]
    nested = sorted({name for name, value in items if not isinstance(value, str) and _has_strings(value)})
    hint = (
        f"Nested text, as in {listed(nested)}, is named with dots, such as doc.text. "
        "A conversation's turns need 'role' and 'content', or 'from' and 'value'. "
    )
    return GuessError(
        f"{where} {problem}. {hint if nested else ''}Set data.text_field (or data.prompt_field and "
        "data.completion_field), or leave this file out of data.path."
    )


def named_fields(config: SourceConfig) -> list[str]:
    """Every name that the config may mean, a prompt's list both whole and in its parts."""
    names = [config.text_field, config.prompt_field, config.completion_field]
    names += (config.prompt_field or "").split(",") + template_names(config.prompt_template or "")
    return [name for name in dict.fromkeys(names) if name]


def wanted_names(config: SourceConfig) -> set[str]:
    """The folded names by which a header, or an object of columns, can be told."""
    return {fold(name) for name in named_fields(config) or TEXT_NAMES}


def is_named(column: str, config: SourceConfig) -> bool:
    """Whether the config names this column or a field within it, or it is a column of ids."""
    names = (*named_fields(config), *ID_COLUMNS)
    return any(f"{fold(name)}.".startswith(f"{fold(column)}.") for name in names)


def is_read_in_any_type(column: str) -> bool:
    """Whether a column of this name is read even if it holds no text."""
    return fold(column) in (*COMPLETION_NAMES, "output", "chat_template_kwargs") or looks_like_flag(column)


def listed(names: Iterable[str]) -> str:
    """The first few names, quoted for a message."""
    return ", ".join(repr(name[:40]) for name in itertools.islice(names, 12)) or "no fields"


def is_text(value: str) -> bool:
    """Whether a string is more than a label: an id, a URL, a date, or any other single word of ASCII."""
    if len(value) > _LONGEST_LABEL or not value.isascii():
        return True
    return len(value.split(None, 1)) > 1 and bool(_LETTER.search(value))


def is_numbers(value: Any) -> bool:
    """Whether a value is a list of numbers or flags. A table's cell holds one as JSON."""
    if isinstance(value, str):
        return bool(_NUMBERS_AS_TEXT.match(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float | None)


def _has_replies(value: Any) -> bool:
    return is_reply(value) or (isinstance(value, list) and any(map(is_turns, value)))


def _has_strings(value: Any) -> bool:
    """Whether a value has a string at any depth, other than a list of tags."""
    tags = isinstance(value, list) and all(isinstance(tag, str) and not is_text(tag) for tag in value)
    return not tags and any(string for string, _ in _strings(value))


def _text_size(value: Any) -> int:
    """The characters of text in a value. Single words count within a list, where they may add up."""
    if isinstance(value, str):
        return len(value) if is_text(value) else 0
    return sum(len(string) for string, in_list in _strings(value) if in_list or is_text(string))


def _strings(value: Any) -> Iterator[tuple[str, bool]]:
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
