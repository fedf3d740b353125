"""Conversations as people store them, and the one form in which freetf keeps them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from freetf.data.names import fold
from freetf.parsing import parse_json

_ROLES = {
    **{name: name for name in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "function-response"), "tool"),
}
_TURNS_AS_TEXT = re.compile(
    r"""\s*\[\s*\{(?=.*?["'](?:role|from)["']\s*:)(?=.*?["'](?:content|value)["']\s*:)""", re.DOTALL
)

Turn = dict[str, Any]
Conversation = dict[str, Any]  # `messages`, `tools`, and `variables` for the template if it has any


def is_turns(value: Any) -> bool:
    """Whether it is a list of messages, or of ShareGPT's turns. A table's cell holds one as JSON."""
    if isinstance(value, str):
        return bool(_TURNS_AS_TEXT.match(value))
    first = value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}
    return {"role", "content"} <= first.keys() or {"from", "value"} <= first.keys()


def from_json(value: Any, name: str) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(
            f"{name!r} is not valid JSON: {value[:40]!r}. Save the data as JSON Lines."
        ) from error


def read_turns(value: Any, name: str, role: str | None) -> list[Turn]:
    """Messages as transformers wants them. A plain text is one turn of `role`. Faults are ValueErrors."""
    if role and isinstance(value, str) and not is_turns(value):
        return [{"role": role, "content": value}] if value else []
    if not isinstance(turns := from_json(value, name), list):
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
    turn = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    speaker = str(turn.pop("role" if "role" in turn else "from", None))
    if (role := _ROLES.get(fold(speaker))) is None:
        raise ValueError(
            f"a turn in {name!r} has the role {speaker[:40]!r}. Use system, user, assistant or tool."
        )
    content = turn.pop("content" if "content" in turn else "value", None)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"a turn in {name!r} has a part that is not text. Remove the row.")
        content = "".join(part["text"] for part in content)
    call = content if speaker == "function_call" else turn.pop("function_call", None)
    if call is not None:
        calls = from_json(call, "function_call")
        calls = calls if isinstance(calls, list) else [calls]
        turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        content = "" if speaker == "function_call" else content
    if not turn.get("tool_calls"):
        turn.pop("tool_calls", None)  # Some templates ask only whether the key is there.
    if not isinstance(content, str | None) and role != "tool":
        raise ValueError(f"a turn in {name!r} holds {str(content)[:40]}, not text. Mend or remove the row.")
    return {"role": role} | ({} if content is None else {"content": content}) | dict(sorted(turn.items()))


def conversation(messages: list[Turn], beside: Mapping[str, Any]) -> Conversation:
    """The messages, joined by the `system`, `tools` and `variables` that their row has beside them."""
    system = beside.get("system")
    if system and not isinstance(system, str):
        raise ValueError(f"'system' holds {str(system)[:40]}, not text. Store it as a string.")
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    elif system and system != messages[0]["content"]:
        messages = [messages[0] | {"content": f"{system}\n\n{messages[0]['content']}"}, *messages[1:]]
    tools = from_json(beside.get("tools") or None, "tools") or None
    found = {"messages": messages, "tools": tools if tools is None or isinstance(tools, list) else [tools]}
    variables = from_json(beside.get("variables") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise ValueError(f"'chat_template_kwargs' holds {str(variables)[:40]!r}. Store it as an object.")
    # A table gives each row the variables of every other, as nulls.
    variables = {name: value for name, value in sorted(variables.items()) if value is not None}
    return found | {"variables": variables} if variables else found


def pack_conversation(context: list[Turn], turns: list[Turn], beside: Mapping[str, Any]) -> bytes | None:
    """As the store keeps it; None if a turn is null, or `turns` has no reply. `context` is not scored."""
    if context and turns[: len(context)] == context:  # Preference data repeats the prompt in each answer.
        turns = turns[len(context) :]
    replies = [turn for turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]
    if not any(turn.get("content", "").strip() or "tool_calls" in turn for turn in replies):
        return None
    messages = [*context, *turns]
    if not all(turn.keys() & {"content", "tool_calls"} for turn in messages):
        return None
    stored = conversation(messages, beside)
    first = len(stored["messages"]) - len(turns) if context else 0
    stored = {"messages": None, "tools": None, "first": first} | stored
    try:
        return json.dumps(stored, ensure_ascii=False, separators=(",", ":"), default=str).encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            "a turn holds half of a surrogate pair, which is not a character. Remove it."
        ) from error


def plain_text(stored: bytes) -> str:
    """What a stored conversation says, with no template."""
    return "\n\n".join(str(turn.get("content", "")) for turn in json.loads(stored)["messages"])
