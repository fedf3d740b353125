"""Synthetic tasks on which it pays to decide before writing.

checks:  >011010010110abbabaababba   twelve parities, and then the message that they check
rules:   314159>951413               digits, and what one of eight hidden rules makes of them
"""

import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

MARK = ">"
# The message bits, counted from 0, whose parity each check is.
PARITIES = np.array([
    (1, 4, 6), (1, 5, 9), (2, 5, 11), (3, 5, 7), (3, 4, 10), (0, 6, 7),
    (0, 1, 4), (2, 3, 4), (2, 3, 10), (1, 5, 7), (0, 5, 7), (7, 9, 10),
])  # fmt: skip
MESSAGE_BITS, CHECK_SYMBOLS, MESSAGE_SYMBOLS = 12, "01", "ab"
DIGITS, RULES = 6, 8
FILLER, FILLER_LETTERS = 4, "abcdefgh"
PREFIX, PREFIX_LETTERS = 2, "ABCDEFGH"
_RULES_ALPHABET = string.digits + MARK + FILLER_LETTERS + PREFIX_LETTERS


@dataclass(frozen=True)
class SyntheticTask:
    """Sequences of `prompt` characters that are given, and `scored` ones that follow."""

    alphabet: str
    prompt: int
    scored: int
    draws: int  # uniform numbers that decide a sequence
    spell: Callable[
        [np.ndarray], np.ndarray
    ]  # from (n, draws) of those to (n, prompt + scored) in `alphabet`


def _checks(uniform: np.ndarray) -> np.ndarray:
    message = (uniform < 0.5).astype(np.int64)
    return np.hstack([np.full((len(message), 1), 4), message[:, PARITIES].sum(2) % 2, 2 + message])


def passes_checks(sample: str) -> bool:
    """Whether the task could have written these characters after its mark."""
    checks, message = sample[: len(PARITIES)], sample[len(PARITIES) :]
    if len(message) != MESSAGE_BITS or not set(message) <= set(MESSAGE_SYMBOLS):
        return False
    bits = np.array([MESSAGE_SYMBOLS.index(symbol) for symbol in message])
    return checks == "".join(CHECK_SYMBOLS[parity] for parity in bits[PARITIES].sum(1) % 2)


def apply_rules(digits: np.ndarray) -> np.ndarray:
    """Digits (n, 6) to each rule's result (n, 8, 6)."""
    rotations = [np.roll(digits, shift, 1) for shift in (-1, 1)]
    sums = [(digits + step) % 10 for step in (1, -1)]
    swapped = digits[:, np.arange(DIGITS) ^ 1]
    return np.stack([digits, digits[:, ::-1], *rotations, *sums, 9 - digits, swapped], 1)


def _rules(filler: int, prefix: int, uniform: np.ndarray) -> np.ndarray:
    def choose(first: int, count: int, symbols: str) -> np.ndarray:
        chosen = (uniform[:, first : first + count] * len(symbols)).astype(np.int64)
        return _RULES_ALPHABET.index(symbols) + chosen

    digits, rule = choose(1, DIGITS, string.digits), (uniform[:, 0] * RULES).astype(np.int64)
    return np.hstack([
        choose(1 + DIGITS + FILLER, prefix, PREFIX_LETTERS),
        digits,
        choose(0, 1, MARK),
        choose(1 + DIGITS, filler, FILLER_LETTERS),
        apply_rules(digits)[np.arange(len(digits)), rule],
    ])  # fmt: skip


def _rules_task(filler: int, prefix: int) -> SyntheticTask:
    draws, spell = 1 + DIGITS + FILLER + PREFIX, partial(_rules, filler, prefix)
    return SyntheticTask(_RULES_ALPHABET, prefix + DIGITS + 1, filler + DIGITS, draws, spell)


PLANNING_TASKS = {
    "checks": SyntheticTask(
        CHECK_SYMBOLS + MESSAGE_SYMBOLS + MARK, 1, len(PARITIES) + MESSAGE_BITS, MESSAGE_BITS, _checks
    ),
    "rules": _rules_task(0, 0),
    "rules_filler": _rules_task(FILLER, 0),
    # A control: random letters before the prompt, which a plain decoder might use as it would a latent.
    "rules_prefix": _rules_task(0, PREFIX),
    "rules_filler_prefix": _rules_task(FILLER, PREFIX),
}
