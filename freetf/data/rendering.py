"""A conversation as a chat template writes it: where each turn lies, and what is left out.

The template writes the conversation twice, once with a numbered tag at both ends of each text. A tag that
is missing shows a loss, and the others give positions. So no template needs a rule of its own.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from freetf.data.names import REASONING_KEYS
from freetf.errors import UserError
from freetf.io import parse_json

Turn = Mapping[str, Any]
Messages = Sequence[Turn]
Render = Callable[[Messages, bool], str]  # The flag asks for the generation prompt.

REASONING = "the reasoning"
THINK, END_THINK = "<think>", "</think>"
_TAG_PREFIX = "9081726354453627180"  # Digits pass through `tojson`, `upper` and the like unchanged.
_TAG = re.compile(_TAG_PREFIX + r"(\d{9})")
_PROBE = _TAG_PREFIX + "9" * 9
# Templates look for these within a text, so a tag stays clear of them.
_MARKUP = re.compile(r"(<[^<>\s]{1,40}>|/\w{0,9}think\b)")
_ATOM = re.compile(r"<[^<>\s]{1,40}>|\d+|[^\W\d]+|.", re.DOTALL)
_NUMBER = re.compile(r"\d+")
_ROLE_ALIASES = {"developer": "system", "ipython": "tool"}


class Rendering:
    """The `text` that a template makes of `messages`, with the position of each turn in it.

    Each of its `losses` is a turn's index, and the words for what the template left out of that turn.
    """

    def __init__(self, render: Render, messages: Messages, generation_prompt: bool) -> None:
        self._render, self.messages = render, messages
        self.text = render(messages, generation_prompt)
        self._tag_owners: list[tuple[int, str]] = []  # as in `losses`
        self._tagged = [self._tag_turn(i, turn) for i, turn in enumerate(messages)]
        untagged, self._places = _untag(render(self._tagged, generation_prompt))
        self._aligned = len(untagged) == len(self.text)
        self.losses = {owner for tag, owner in enumerate(self._tag_owners) if tag not in self._places}
        self.losses.update(self._misprinted_objects())
        self._turn_places: dict[int, list[int]] = {}
        for tag, place in self._places.items():
            self._turn_places.setdefault(self._tag_owners[tag][0], []).append(place)
        self._contexts = list(self._short_contexts())
        self._last_question = max((i for i, turn in enumerate(messages) if turn["role"] == "user"), default=0)

    @classmethod
    def best_spelling(cls, render: Render, messages: Messages, generation_prompt: bool) -> "Rendering":
        """The rendering of the first spelling of the messages that loses least."""
        found, errors = [], []
        for spelling in _spellings(messages):
            try:
                found.append(cls(render, spelling, generation_prompt))
            except UserError as error:
                errors.append(error)
                continue
            if not found[-1]._forbidden_losses():
                break
        if not found:
            raise errors[0]
        return min(found, key=lambda rendering: len(rendering._forbidden_losses()))

    def require_complete(self, first: int = 0) -> None:
        """Raises a UserError if a turn from `first` on has lost anything but its reasoning."""
        if lost := [what for i, what in self._forbidden_losses() if i >= first]:
            raise loss_error(lost[0])

    def has_reasoning(self, i: int) -> bool:
        return (i, REASONING) in self._tag_owners

    def prompt_end(self, i: int) -> tuple[int, bool]:
        """Where the generation prompt of reply `i` ends, and whether the text has all of its ending."""
        return self._end_of(self._render(self._context(i), True), i)

    def reply_start(self, i: int) -> int:
        """Where reply `i` starts.

        Few templates have generation tags, and those that do disagree on whether a turn's header is in them.
        """
        if i and (found := self.prompt_end(i))[1]:
            return found[0]
        # The template writes a turn otherwise once it is past. So a probe stands in for this reply.
        turns = [*self._context(i), {"role": "assistant", "content": _PROBE}]
        if i < self._last_question:
            turns.append({"role": "user", "content": "?"})
        return self._end_of(self._render(turns, False).partition(_PROBE)[0], i)[0]

    def turn_end(self, i: int) -> int:
        """Where turn `i` ends, with all that the template writes to close it."""
        return self._end_of(self._render([*self._context(i), self._tagged[i]], False), i + 1)[0]

    def turn_gap(self, i: int) -> tuple[int, int]:
        """Where the last text of turn `i` ends, and where the next turn's first text starts; 0 for none."""
        later = self._turn_places.get(i + 1, [0]) if i + 1 < len(self.messages) else [len(self.text)]
        return max(self._turn_places.get(i, [0])), min(later)

    def _forbidden_losses(self) -> list[tuple[int, str]]:
        """The losses other than reasoning, which a template has the right to drop."""
        return sorted(loss for loss in self.losses if loss[1] != REASONING)

    def _context(self, i: int) -> list[Turn]:
        return [self._tagged[j] for j in self._contexts[i]]

    def _end_of(self, tagged: str, following: int) -> tuple[int, bool]:
        """Where in `text` a rendering of turns before `following` ends, and whether both end alike."""
        if not self._aligned:
            raise UserError(
                "the chat template changes the turns' texts, so that the replies cannot be found. "
                "Remove the conversation, or use another template."
            )
        part, places = _untag(tagged)
        shared = [(place, self._places[tag]) for tag, place in places.items() if tag in self._places]
        there, here = max(shared, default=(0, 0))
        alike = True
        for atom in _ATOM.findall(part, there):
            if atom.isdigit() and (number := _NUMBER.match(self.text, here)):  # Turns may be numbered.
                here = number.end()
            elif self.text.startswith(atom, here):
                here += len(atom)
            else:
                alike = False
        return min([here, *self._turn_places.get(following, [])]), alike

    def _short_contexts(self) -> Iterator[list[int]]:
        """For each turn, the few earlier ones that stand in for all, so that the work stays linear."""
        roles = [turn["role"] for turn in self.messages]
        head = next((i for i, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
        question: list[int] = []
        recent = head
        for i, role in enumerate(roles):
            yield [*range(min(i, head)), *question, *range(recent, i)] if role == "assistant" else []
            if i in self._turn_places and role == "user":
                question, recent = [i], i + 1
            elif i in self._turn_places and role == "assistant":
                recent = i

    def _tag_turn(self, i: int, turn: Turn) -> Turn:
        """Turn `i` with tags around its text, its reasoning and the names of the tools that it calls."""
        tagged = dict(turn)
        if isinstance(content := turn.get("content"), str):
            thought, end, said = content.rpartition(END_THINK)
            if turn["role"] != "assistant":
                thought, end, said = "", "", content
            what = "the text of a reply" if turn["role"] == "assistant" else f"the {turn['role']} turn"
            if (bare := said.strip()) and not _MARKUP.sub("", bare).strip():
                said = said.replace(bare, self._tag(bare, i, what))
            else:
                said = self._tag_runs(said, i, what)
            tagged["content"] = self._tag_runs(thought, i, REASONING) + end + said
        if reasoning := reasoning_of(turn):
            with_tags = self._tag_runs(reasoning, i, REASONING)
            tagged |= {key: with_tags for key in REASONING_KEYS if turn.get(key) == reasoning}
        return _with_calls(tagged, "name", lambda name: self._tag(str(name), i, "the tool calls"))

    def _tag_runs(self, text: str, i: int, what: str) -> str:
        """The text with tags around each stretch between its markup."""
        runs = _MARKUP.split(text)
        runs[::2] = [
            run.replace(bare, self._tag(bare, i, what)) if (bare := run.strip()) else run for run in runs[::2]
        ]
        return "".join(runs)

    def _tag(self, text: str, i: int, what: str) -> str:
        self._tag_owners += [(i, what), (i, what)]
        return f"{_TAG_PREFIX}{len(self._tag_owners) - 2:09}{text}{_TAG_PREFIX}{len(self._tag_owners) - 1:09}"

    def _misprinted_objects(self) -> Iterator[tuple[int, str]]:
        """The losses of objects, which take no tags, as the first tool result and arguments show them."""
        turns = list(enumerate(self.messages))
        for i, turn in [(i, turn) for i, turn in turns if _is_result(turn, dict | list)][:1]:
            if _as_text(turn["content"]) not in self.text:
                yield i, f"the {turn['role']} turn"
        arguments = [(i, call.get("arguments")) for i, turn in turns for call in _functions(turn)]
        for i, given in [(i, given) for i, given in arguments if given and isinstance(given, dict)][:1]:
            if self.text.count(str(given)) > sum(str(t.get("content")).count(str(given)) for _, t in turns):
                yield i, "the JSON of the tool calls"


def loss_error(what: str) -> UserError:
    return UserError(
        f"the chat template would leave out {what}. Set model.chat_template to a template with a place "
        "for that, or change the conversation."
    )


def reasoning_of(turn: Turn) -> str:
    """The reasoning that a turn has beside its content."""
    return next((turn[key] for key in REASONING_KEYS if turn.get(key) and isinstance(turn[key], str)), "")


def _untag(tagged: str) -> tuple[str, dict[int, int]]:
    """The text without its tags, and the position in it at which each tag first stood."""
    pieces = _TAG.split(tagged)
    places: dict[int, int] = {}
    for tag, place in zip(pieces[1::2], itertools.accumulate(map(len, pieces[::2])), strict=False):
        places.setdefault(int(tag), place)
    return "".join(pieces[::2]), places


def _spellings(messages: Messages) -> Iterator[Messages]:
    """The messages in each of the forms that templates ask for, with transformers' form first."""
    spellings = [[_with_calls(_with_text(turn, int | float), "arguments", _as_object) for turn in messages]]
    yield spellings[0]
    changes: list[Callable[[Turn], Turn]] = [
        lambda turn: {**turn, "role": _ROLE_ALIASES.get(turn["role"], turn["role"])},
        lambda turn: _with_text(turn, dict | list),
        lambda turn: {**turn, "content": turn.get("content") or ""},
        lambda turn: {**turn, "content": turn.get("content") or None} if "tool_calls" in turn else turn,
        lambda turn: _with_calls(turn, "arguments", _as_text),
    ]
    for change in changes:
        for spelling in list(spellings):
            if (changed := [change(turn) for turn in spelling]) not in spellings:
                spellings.append(changed)
                yield changed


def _functions(turn: Turn) -> list[Mapping[str, Any]]:
    return [call.get("function", call) for call in turn.get("tool_calls") or ()]


def _with_calls(turn: Turn, key: str, change: Callable[[Any], Any]) -> Turn:
    """The turn with the `key` of each function that it calls changed."""
    calls = []
    for call, function in zip(turn.get("tool_calls") or (), _functions(turn), strict=True):
        changed = {**function, key: change(function[key])} if key in function else function
        calls.append({**call, "function": changed} if "function" in call else changed)
    return {**turn, "tool_calls": calls} if calls else turn


def _with_text(turn: Turn, kind: Any) -> Turn:
    """The turn with its content as JSON, if that is a tool's result of this `kind`."""
    return {**turn, "content": _as_text(turn["content"])} if _is_result(turn, kind) else turn


def _is_result(turn: Turn, kind: Any) -> bool:
    return turn["role"] in ("tool", "ipython") and isinstance(turn.get("content"), kind)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_object(arguments: Any) -> Any:
    """A call's arguments as an object. OpenAI's format holds them as a JSON string."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            return parse_json(arguments or "{}")
    return arguments
