"""Every key of a command, with its type and its description."""

import inspect
import re
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any

from freetf.model.config import FreeTransformerConfig
from freetf.settings import TARGET, RunConfig

# The data or the starting model decides these fields of a model.
NO_KEYS = ("eos_id", "stop_ids", "bos_id", "chat_prompts", "sampling")
_source = cache(inspect.getsource)


@dataclass
class Key:
    owner: type
    name: str
    type: Any

    @property
    def description(self) -> str:
        """The comment that ends the field's line, or else the comment lines right above it."""
        if self.name == TARGET:
            return "a FreeTransformer class of your own, such as my_blocks.MyModel"
        pattern = rf"^((?:    # .*\n)*)    {self.name}: .*?(?:  # (.*))?$"
        for owner in self.owner.__mro__[:-1]:
            if found := re.search(pattern, _source(owner), re.MULTILINE):
                return found[2] or " ".join(found[1].replace("    # ", "").split())
        return ""


def list_keys(schema: type, prefix: str = "") -> dict[str, Key]:
    """By dotted name."""
    keys: dict[str, Key] = {}
    for field in fields(schema):
        if schema is RunConfig and field.name == "model":
            model = list_keys(FreeTransformerConfig, "model.")
            keys |= {name: key for name, key in model.items() if key.name not in NO_KEYS}
            keys[f"model.{TARGET}"] = Key(schema, TARGET, str)
        elif isinstance(field.type, type) and is_dataclass(field.type):
            keys |= list_keys(field.type, f"{prefix}{field.name}.")
        else:
            keys[prefix + field.name] = Key(schema, field.name, field.type)
    return keys
