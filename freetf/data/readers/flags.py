"""The keys by which a row, a turn or a part says that its reply is not to be trained on."""

import re
from functools import lru_cache
from typing import Any

from freetf.data.names import fold
from freetf.data.readers.token_ids import SCORE_COLUMNS

# Each flag that freetf knows, and the value with which its reply is trained on.
FLAGS = {
    **dict.fromkeys(("weight", "loss_weight", "train", "training", "loss", "label", "kto_tag"), True),
    "masked": False,
}
_ALSO_DATA = ("weight", "loss", "label", "training")  # A row may have other uses for these names.
# Words that make an unknown key look like a flag: those that let a reply in, and those that keep it out.
_IN = re.compile(
    r"train\w*|loss|weights?|labels?|learn\w*|supervised?|kto|good|correct|chosen|accepted|approved"
    r"|desirable|preferred|keep|include"
)
_OUT = re.compile(
    r"mask\w*|skip\w*|ignored?|excluded?|discard\w*|drop|bad|wrong|incorrect|rejected|undesirable|untrain\w*"
)
# With one of these a key holds a measure or an answer, as `score_rejected` and `correct_option` do.
_NO_FLAG = re.compile(r"score|rating|rate|count|num|len|length|id|idx|index|answer|option|choice")
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False}


def truth(value: Any) -> bool | None:
    """What a flag's value says, also as a table's cell spells it. None if it is neither true nor false."""
    if isinstance(value, str):
        try:
            value = float(value.replace(",", "."))
        except ValueError:
            return _TRUTHS.get(fold(value))
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def switches_off(name: str, value: Any, of_row: bool = False) -> bool:
    """Whether a key keeps its reply out of training. One that may or may not is a ValueError."""
    if not looks_like_flag(name) or value in (None, ""):
        return False
    known = FLAGS.get(fold(name))
    # A row's label of 0 is as often a class as a verdict.
    numbered = of_row and fold(name) == "label" and fold(str(value)) not in ("true", "false")
    if known is not None and truth(value) is not None and not numbered:
        return truth(value) != known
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
    if isinstance(value, list | dict):
        if not of_row:
            return bool(value)
        # A tokenized copy of the row may lie beside it, with its labels and masks.
        if name in ("attention_mask", *SCORE_COLUMNS):
            return any(isinstance(item, bool) for item in value)
        return bool(value) and all(isinstance(item, int | float) for item in value)
    if fold(name) in ("chosen", "rejected") and not isinstance(value, bool):  # a reply of preference data
        return False
    if isinstance(value, str) and fold(name) == "label" and _OUT.fullmatch(fold(value)):
        return True
    return (False if value in (-1, "-1") else truth(value)) in _alarming_values(name)


@lru_cache(maxsize=1024)
def _alarming_values(name: str) -> tuple[bool, ...]:
    """The values with which a key of this name could keep a reply out."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if any(map(_NO_FLAG.fullmatch, words)) and words[0] not in ("is", "has"):
        return ()
    lets_in, keeps_out = any(map(_IN.fullmatch, words)), any(map(_OUT.fullmatch, words))
    negated = not {"no", "not", "non", "dont"}.isdisjoint(words)
    if "mask" in words or (keeps_out and negated):  # A mask of 1 hides a turn, or else selects it.
        return False, True
    if keeps_out or (lets_in and negated):
        return (True,)
    return (False,) if lets_in else ()
