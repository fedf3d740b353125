"""Conversations as people store them, and the one form in which freetf keeps them.

Faults are ValueErrors, to which the caller adds the file and the line.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from freetf.data.names import REASONING_KEYS, SCORE_COLUMNS, fold
from freetf.io import parse_json

Turn = dict[str, Any]
Conversation = dict[str, Any]  # `messages`, `tools`, and `variables` for the template if it has any

# Each flag that freetf knows, and the value with which its reply is trained on.
FLAGS = {
    **dict.fromkeys(("weight", "loss_weight", "train", "training", "loss", "label", "kto_tag"), True),
    "masked": False,
}
_ALSO_DATA = ("weight", "loss", "label", "training")  # A row may have other uses for these names.
# Words that make an unknown key look like a flag: those that let a reply in, and those that keep it out.
_INCLUDING = re.compile(
    r"train\w*|loss|weights?|labels?|learn\w*|supervised?|kto|good|correct|chosen|accepted|approved"
    r"|desirable|preferred|keep|include"
)
_EXCLUDING = re.compile(
    r"mask\w*|skip\w*|ignored?|excluded?|discard\w*|drop|bad|wrong|incorrect|rejected|undesirable|untrain\w*"
)
# With one of these a key holds a measure or an answer, as `score_rejected` and `correct_option` do.
_NO_FLAG = re.compile(r"score|rating|rate|count|num|len|length|id|idx|index|answer|option|choice")
_FLAG_WORDS = {"true": True, "false": False, "yes": True, "no": False}

_ROLES = {
    **{name: name for name in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "function-response"), "tool"),
}
_TURNS_AS_TEXT = re.compile(
    r"""\s*\[\s*\{(?=.*?["'](?:role|from)["']\s*:)(?=.*?["'](?:content|value)["']\s*:)""", re.DOTALL
)
_REPLY_AS_TEXT = re.compile(r'\s*\{\s*"(?:role|from)"\s*:\s*"(?:assistant|gpt)"')
_TURN_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS, *FLAGS}
# What each type of part adds to its turn.
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "content"),
    **dict.fromkeys(("reasoning", "reasoning_text", "thinking"), "reasoning_content"),
    "tool_call": "function_call",
}
_MAX_DEPTH = 100  # of lists and objects; rendering a conversation recurses into them


def pack_conversation(context: list[Turn], turns: list[Turn], extras: Mapping[str, Any]) -> bytes | None:
    """The stored JSON of `turns` after an unscored `context`. None if a turn is null, or none replies."""
    if context and turns[: len(context)] == context:  # Preference data repeats the prompt in each answer.
        turns = turns[len(context) :]
    replies = [turn for turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]
    if not any(turn.get("content", "").strip() or "tool_calls" in turn for turn in replies):
        return None
    messages = [*context, *turns]
    if not all(turn.keys() & {"content", "tool_calls"} for turn in messages):
        return None
    stored = conversation(messages, extras)
    first = len(stored["messages"]) - len(turns) if context else 0
    stored = {"messages": None, "tools": None, "first": first} | stored
    try:
        return json.dumps(stored, ensure_ascii=False, separators=(",", ":"), default=str).encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            "a turn holds half of a surrogate pair, which is not a character. Remove it."
        ) from error


def conversation(messages: list[Turn], extras: Mapping[str, Any]) -> Conversation:
    """The messages, joined by the `system`, `tools` and `variables` that their row has beside them."""
    system = extras.get("system")
    if system and not isinstance(system, str):
        raise ValueError(f"'system' holds {str(system)[:40]}, not text. Store it as a string.")
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    elif system and system != messages[0]["content"]:
        messages = [messages[0] | {"content": f"{system}\n\n{messages[0]['content']}"}, *messages[1:]]
    tools = from_json(extras.get("tools") or None, "tools") or None
    found: Conversation = {"messages": messages, "tools": tools and _as_list(tools)}
    variables = from_json(extras.get("variables") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise ValueError(f"'chat_template_kwargs' holds {str(variables)[:40]!r}. Store it as an object.")
    # A table gives each row the variables of every other, as nulls.
    variables = {name: value for name, value in sorted(variables.items()) if value is not None}
    if variables:
        found["variables"] = variables
    if _is_too_deep(found):
        raise ValueError(f"the conversation is nested more than {_MAX_DEPTH} deep. Mend or remove the row.")
    return found


def plain_text(stored: bytes) -> str:
    """The texts of a stored conversation's turns, with no template."""
    return "\n\n".join(str(turn.get("content", "")) for turn in json.loads(stored)["messages"])


def is_turns(value: Any) -> bool:
    """Whether a value is a list of messages, or of ShareGPT's turns. A table's cell holds one as JSON."""
    if isinstance(value, str):
        return bool(_TURNS_AS_TEXT.match(value))
    return isinstance(value, list) and bool(value) and _is_turn(value[0])


def is_reply(value: Any) -> bool:
    """Whether a completion is given as turns, or as one turn."""
    return (
        is_turns(value) or _is_turn(value) or (isinstance(value, str) and bool(_REPLY_AS_TEXT.match(value)))
    )


def _is_turn(value: Any) -> bool:
    keys = value.keys() if isinstance(value, dict) else set()
    return any(pair <= keys for pair in ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"}))


def read_turns(value: Any, name: str, role: str | None) -> list[Turn]:
    """The messages in the field `name`, in transformers' form. A plain text is one turn of `role`."""
    if role and isinstance(value, str) and not is_reply(value):
        return [{"role": role, "content": value}] if value else []
    turns = from_json(value, name)
    if not isinstance(turns := [turns] if role and _is_turn(turns) else turns, list):
        raise ValueError(f"{name!r} holds {str(value)[:40]!r}, not a list of turns. Mend or remove the row.")
    return [_message(turn, name) for turn in turns]


def read_history(value: Any) -> list[Turn]:
    """Alpaca's earlier exchanges, each a question and its answer."""
    name = "history"
    exchanges = from_json(value or [], name)
    if not isinstance(exchanges, list) or not all(isinstance(x, list) and len(x) == 2 for x in exchanges):
        raise ValueError(f"{name!r} is not a list of [question, answer]. Mend or remove the row.")
    roles = ("user", "assistant")
    return [_message({"role": roles[i], "content": x[i]}, name) for x in exchanges for i in (0, 1)]


def _message(turn: Any, name: str) -> Turn:
    """A turn with a standard role, its parts joined, its calls as `tool_calls`, and its flags as `weight`."""
    turn = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    speaker = str(turn.pop("role" if "role" in turn else "from", None))
    if (role := _ROLES.get(fold(speaker))) is None:
        raise ValueError(
            f"a turn in {name!r} has the role {speaker[:40]!r}. Use system, user, assistant or tool."
        )
    content = turn.pop("content" if "content" in turn else "value", None)
    off = role == "assistant" and _is_off(turn)
    if isinstance(content, list):
        parts, parts_off = _join_parts(content, name, role == "assistant")
        content, off = parts.pop("content", ""), off or parts_off
        if both := parts.keys() & turn.keys():
            raise ValueError(f"a turn in {name!r} has {min(both)!r} both as a key and as a part. Remove one.")
        turn |= parts
    if off and turn.get("weight") != 0:
        turn["weight"] = 0
    call = content if speaker == "function_call" else turn.pop("function_call", None)
    if call is not None:
        calls = [from_json(one, "function_call") for one in _as_list(from_json(call, "function_call"))]
        turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        content = "" if speaker == "function_call" else content
    # Some templates ask only whether the key is there.
    if calls := from_json(turn.pop("tool_calls", None) or None, "tool_calls"):
        functions = [
            call.get("function", call) if isinstance(call, dict) else None for call in _as_list(calls)
        ]
        if not all(isinstance(function, dict) and function.get("name") for function in functions):
            raise ValueError(f"a turn in {name!r} has a tool call with no name. Mend or remove the row.")
        turn["tool_calls"] = _as_list(calls)
    if odd := [key for key in REASONING_KEYS if turn.get(key) and not isinstance(turn[key], str)]:
        raise ValueError(f"a turn in {name!r} has a {odd[0]!r} that is not text. Store it as a string.")
    if not isinstance(content, str | None) and role != "tool":
        raise ValueError(f"a turn in {name!r} holds {str(content)[:40]}, not text. Mend or remove the row.")
    return {"role": role} | ({} if content is None else {"content": content}) | dict(sorted(turn.items()))


def _join_parts(parts: list[Any], name: str, of_reply: bool) -> tuple[dict[str, Any], bool]:
    """The keys that typed parts give their turn, and whether their flags keep it out of training."""
    texts: dict[str, list[str]] = {}
    for part in parts:
        kind = str(part.get("type") or "text") if isinstance(part, dict) else type(part).__name__
        keys = ("text", "value", kind) if kind in _PARTS else ()
        if (text := next((part[key] for key in keys if isinstance(part.get(key), str)), None)) is None:
            raise ValueError(
                f"a turn in {name!r} has a part of type {kind[:40]!r} that is not text. Remove it."
            )
        texts.setdefault(_PARTS[kind], []).append(text)
    off = {of_reply and _is_off(part) for part in parts}
    if len(off) > 1:
        flags = sorted({key for part in parts for key in part if fold(key) in FLAGS})
        raise ValueError(
            f"{flags[0]!r} keeps only a part of a reply in {name!r} out of training, and a reply is scored "
            "whole or not at all. Put the flag on the turn, or remove it."
        )
    joined = {key: found if key == "function_call" else "".join(found) for key, found in texts.items()}
    return joined, any(off)


def unknown_keys(turns: list[Turn]) -> list[str]:
    return [key for turn in turns for key in turn if fold(key) not in _TURN_KEYS]


def flag_value(value: Any) -> bool | None:
    """A flag's value as a bool, also as a table's cell spells it. None if it is neither true nor false."""
    if isinstance(value, str):
        try:
            value = float(value.replace(",", "."))
        except ValueError:
            return _FLAG_WORDS.get(fold(value))
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def switches_off(name: str, value: Any, of_row: bool = False) -> bool:
    """Whether a key keeps its reply out of training. One that may or may not is a ValueError."""
    if not looks_like_flag(name) or value in (None, ""):
        return False
    known = FLAGS.get(fold(name))
    # A row's label of 0 is as often a class as a verdict.
    numbered = of_row and fold(name) == "label" and fold(str(value)) not in ("true", "false")
    if known is not None and flag_value(value) is not None and not numbered:
        return flag_value(value) != known
    unclear = known is not None and not (of_row and fold(name) in _ALSO_DATA)
    if unclear or _may_switch_off(name, value, of_row):
        raise ValueError(
            f"{name[:40]!r} is {value!r:.40}, which may mean that the reply is not to be trained on, or only "
            'in part. Write "train": true or false in its place, or remove the key.'
        )
    return False


def looks_like_flag(name: str) -> bool:
    return bool(_alarming_values(name))


def _may_switch_off(name: str, value: Any, of_row: bool) -> bool:
    """Whether a key that is no known flag, with this value, could be meant to keep a reply out."""
    if isinstance(value, list | dict):
        if not of_row:
            return bool(value)
        # A tokenized copy of the row may lie beside it, with its labels and masks.
        if name in ("attention_mask", *SCORE_COLUMNS):
            return any(isinstance(item, bool) for item in value)
        return bool(value) and all(isinstance(item, int | float) for item in value)
    if fold(name) in ("chosen", "rejected") and not isinstance(value, bool):  # a reply of preference data
        return False
    if isinstance(value, str) and fold(name) == "label" and _EXCLUDING.fullmatch(fold(value)):
        return True
    return (False if value in (-1, "-1") else flag_value(value)) in _alarming_values(name)


@lru_cache(maxsize=1024)
def _alarming_values(name: str) -> tuple[bool, ...]:
    """The values with which a key of this name could keep a reply out."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if any(map(_NO_FLAG.fullmatch, words)) and words[0] not in ("is", "has"):
        return ()
    lets_in, keeps_out = any(map(_INCLUDING.fullmatch, words)), any(map(_EXCLUDING.fullmatch, words))
    negated = not {"no", "not", "non", "dont"}.isdisjoint(words)
    if "mask" in words or (keeps_out and negated):  # A mask of 1 hides a turn, or else selects it.
        return False, True
    if keeps_out or (lets_in and negated):
        return (True,)
    return (False,) if lets_in else ()


def _is_off(keys: Mapping[str, Any]) -> bool:
    return any(switches_off(key, value) for key, value in keys.items())


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def from_json(value: Any, name: str) -> Any:
    """The value of the field `name`, which a table's cell holds as JSON."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(
            f"{name!r} is not valid JSON: {value[:40]!r}. Save the data as JSON Lines."
        ) from error


def _is_too_deep(value: Any, room: int = _MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return room < 0 or any(_is_too_deep(item, room - 1) for item in inner)
