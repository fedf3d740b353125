"""How users name fields: in any case, with dots for nested ones, and within a prompt template."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

SCORE_COLUMNS = ("labels", "completion_mask", "assistant_masks")  # They say which of a row's ids are scored.
ID_COLUMNS = ("input_ids", "attention_mask", *SCORE_COLUMNS)
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\\\\n|\\n|\{([^{}]+)\}")
_ESCAPES = {"{{": "{", "}}": "}", "\\\\n": "\\n", "\\n": "\n"}


def fold(name: str) -> str:
    """A field's name without the differences that people do not see or mean."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def template_names(template: str) -> list[str]:
    """The fields that a prompt template names, each once."""
    return list(dict.fromkeys(filter(None, _TEMPLATE_PART.findall(template))))


def fill_template(template: str, value: Callable[[str], str]) -> str:
    """The template with each name replaced by its `value`, and its escapes resolved."""
    return _TEMPLATE_PART.sub(lambda part: value(part[1]) if part[1] else _ESCAPES[part[0]], template)


def unnest(row: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """The row with each object or list that a folded name reaches into replaced by its dotted entries."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        reached = isinstance(value, dict | list) and any(w.startswith(f"{fold(name)}.") for w in wanted)
        if reached and fold(name) not in wanted:
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            flat = unnest({f"{name}.{key}": inner for key, inner in entries}, wanted) | flat
        else:
            flat[name] = value
    return flat
