"""What a field of the schema says about its key (its bounds and roles), and trees of keys.

Importing this loads neither the model's config nor the data's.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any

Tree = dict[str, Any]  # settings as nested dictionaries


class Role(Enum):
    """What a key matters to. A key with no role may change in a resume, and tells runs apart."""

    RESULT = auto()  # it changes what is trained: a resume keeps it, and the default folder depends on it
    STATE = auto()  # the weights, the optimizer's state or the tokenizer depend on it: a fork keeps it
    LATENT = auto()  # a baseline ignores it
    SHAPE = auto()  # a model's preset stands for it, even one that leaves it at its default
    FROM_DATA = auto()  # it is known only once the data is prepared
    WINDOW = auto()  # likewise under data.max_seq_len
    BOOKKEEPING = auto()  # it changes neither the result nor the speed, so a comparison ignores it
    UNLISTED = auto()  # `freetf runs` does not show it
    ONE_JOB = auto()  # it is not taken over from a run's config.yaml


@dataclass(frozen=True)
class Bounds:
    """The values that a key takes, besides None."""

    words: str  # as in "must be ..."
    allows: Callable[[Any], bool]


def between(low: float, high: float) -> Bounds:
    return Bounds(f"from {low:,} to {high:,}", lambda value: low <= value <= high)


def at_most(high: int) -> Bounds:
    return Bounds(f"at most {high:,}", lambda value: value == "auto" or value <= high)


def one_of(*choices: str) -> Bounds:
    return Bounds(f"one of {', '.join(choices)}", lambda value: value in choices)


POSITIVE = Bounds("positive", lambda value: not isinstance(value, str) and 0 < value < math.inf)
POSITIVE_OR_AUTO = Bounds("positive or auto", lambda value: value == "auto" or POSITIVE.allows(value))
NOT_NEGATIVE = Bounds("finite and at least 0", lambda value: value == 0 or POSITIVE.allows(value))
SHARE = between(0, 1)


def setting(default: Any, *traits: Bounds | Role) -> Any:
    """A dataclass field with bounds and roles. A class as the `default` makes a new value each time."""
    metadata = {
        "bounds": [trait for trait in traits if isinstance(trait, Bounds)],
        "roles": {trait for trait in traits if isinstance(trait, Role)},
    }
    if isinstance(default, type):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


class Section:
    """A dataclass of settings that can check itself."""

    def problems(self, prefix: str = "") -> list[str]:
        """What is wrong with the values, which the user knows as `prefix` and a field's name."""
        found = []
        for entry in fields(self):  # type: ignore[arg-type]
            key, value = prefix + entry.name, getattr(self, entry.name)
            if isinstance(value, Section):
                found += value.problems(f"{key}.")
            elif value is not None:
                broken = (bounds for bounds in entry.metadata.get("bounds", ()) if not bounds.allows(value))
                if bounds := next(broken, None):
                    found.append(f"{key} must be {bounds.words}, not {value!r}")
        return found + self.conflicts(prefix)

    def conflicts(self, prefix: str) -> list[str]:
        """The problems that involve several keys."""
        return []


def flatten(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """Nested mappings as one, by dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}{separator}{inner}": leaf for inner, leaf in flatten(value, separator).items()}
        else:
            flat[key] = value
    return flat


def drop(tree: Tree, *keys: str) -> None:
    """Removes these dotted keys, as far as the tree has them."""
    for key in keys:
        *sections, name = key.split(".")
        part: Any = tree
        for section in sections:
            part = part.get(section) if isinstance(part, dict) else None
        if isinstance(part, dict):
            part.pop(name, None)


def merged(below: Tree, above: Tree) -> Tree:
    both = {key for key in above if isinstance(below.get(key), dict) and isinstance(above[key], dict)}
    return below | above | {key: merged(below[key], above[key]) for key in both}


def ramp(first: float, final: float | None, step: int, steps: int) -> float:
    """The value after `step` of `steps` of a key that moves linearly to its `final_` key, if that is set."""
    return first if final is None else first + (final - first) * step / steps
