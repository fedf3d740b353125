"""Rows that are already tokenized, in transformers' and TRL's columns."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from freetf.io import from_json

SCORE_COLUMNS = ("labels", "completion_mask", "assistant_masks")
_IGNORE = -100
_IDS_AS_TEXT = re.compile(r"\s*\[\s*-?\d+\s*(,\s*-?\d+\s*)*\]\s*")
_NUMBERS_AS_TEXT = re.compile(r"\s*\[\s*(-?\d|true|false|null|nan)", re.IGNORECASE)


def is_ids(value: Any) -> bool:
    """Whether it is a list of whole numbers. A table's cell holds one as JSON."""
    if isinstance(value, str):
        return bool(_IDS_AS_TEXT.fullmatch(value))
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def is_numbers(value: Any) -> bool:
    """Looser, for a column whose name says what it is: masks are also stored as flags, and ids as floats."""
    if isinstance(value, str):
        return bool(_NUMBERS_AS_TEXT.match(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float | None)


def pack_ids(name: str, value: Any, beside: Mapping[str, Any]) -> bytes | None:
    """As the store keeps them; None if nothing is to be scored. Faults are ValueErrors.

    With a column that says what is scored, "edges" has the positions at which scoring goes on and off.
    """
    ids = _numbers(name, value)
    columns = {key: _numbers(key, column) for key, column in beside.items()}
    for key, column in columns.items():
        if len(column) != len(ids):
            raise ValueError(f"{key!r} has {len(column)} entries, and {name!r} {len(ids)}. Make them equal.")
    real = columns.pop("attention_mask", np.ones_like(ids)) != 0
    scored = real.copy()
    for key, column in columns.items():
        scored &= column != (_IGNORE if key == "labels" else 0)
    if (columns.get("labels", ids) != ids)[scored].any():
        raise ValueError(f"'labels' differs from {name!r}. Each must be its id, unshifted, or {_IGNORE}.")
    ids, scored = ids[real], scored[real]
    scored[:1] &= not columns  # The first id has nothing before it.
    if not scored.any():
        return None
    edges = {"edges": np.flatnonzero(np.diff(scored, prepend=False)).tolist()} if columns else {}
    return json.dumps({"ids": ids.tolist()} | edges, separators=(",", ":")).encode()


def _numbers(name: str, value: Any) -> np.ndarray:
    numbers = from_json(value, name)
    if not isinstance(numbers, list) or not all(
        isinstance(n, int | float) and abs(n) < 1 << 62 and n == int(n) for n in numbers
    ):
        raise ValueError(f"{name!r} holds {str(value)[:40]}, not whole numbers. Mend or remove the row.")
    return np.array(numbers, dtype=np.int64)
