"""The words that mark each group of texts, by Fisher's exact test."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Regex, pre_tokenizers

FALSE_DISCOVERY_RATE = 0.05
MIN_TEXTS = 3  # A rarer word can hardly pass, and testing it would cost the others their chance.

# Runs of letters or of signs, and single characters of the scripts that have no spaces.
_WORDS = pre_tokenizers.Sequence(
    [pre_tokenizers.Split(Regex(r"\p{Han}|\p{Hiragana}"), "isolated"), pre_tokenizers.Whitespace()]
)


@dataclass
class Mark:
    """A word that more of one group's texts have than chance explains."""

    word: str
    within: float  # the share of the group's texts that have it
    elsewhere: float  # the share of all other texts
    p_value: float


def marking_words(groups: Sequence[Sequence[str]]) -> list[list[Mark]]:
    """Each group's marks, the surest first.

    A word must pass two one-sided tests: more of the group's texts have it, and it makes up more of their
    words. By the first alone, long texts would be marked by any word. By the second alone, one text that
    repeats a word would do. The Benjamini-Hochberg rule holds the false discovery rate over all the tests.
    """
    texts, uses = [Counter[str]() for _ in groups], [Counter[str]() for _ in groups]
    for number, group in enumerate(groups):
        for text in group:
            words = [word for word, _ in _WORDS.pre_tokenize_str(text)]
            texts[number].update(set(words))
            uses[number].update(words)
    all_texts, all_uses, total = sum(texts, Counter[str]()), sum(uses, Counter[str]()), sum(map(len, groups))
    tested = sorted(word for word, count in all_texts.items() if count >= MIN_TEXTS)
    all_words = all_uses.total()
    log_factorials = np.append(0, np.log(np.arange(1, max(total, all_words) + 1)).cumsum())

    found = []
    for number, size in enumerate(map(len, groups)):
        own_words = uses[number].total()
        for word in tested:
            if (count := texts[number][word]) * total > all_texts[word] * size:
                p_value = max(
                    _upper_tail(count, size, all_texts[word], total, log_factorials),
                    _upper_tail(uses[number][word], own_words, all_uses[word], all_words, log_factorials),
                )
                elsewhere = (all_texts[word] - count) / (total - size)
                found.append((number, Mark(word, count / size, elsewhere, p_value)))
    found.sort(key=lambda entry: entry[1].p_value)
    step = FALSE_DISCOVERY_RATE / max(1, len(tested) * len(groups))
    passed = max((rank for rank, (_, mark) in enumerate(found, 1) if mark.p_value <= rank * step), default=0)
    return [[mark for owner, mark in found[:passed] if owner == number] for number in range(len(groups))]


def _upper_tail(count: int, size: int, having: int, total: int, log_factorials: np.ndarray) -> float:
    """The chance that `count` or more of `size` items are hits, if `having` of the `total` are."""

    def log_choose(n: int, k: np.ndarray | int) -> np.ndarray:
        return log_factorials[n] - log_factorials[k] - log_factorials[n - k]

    counts = np.arange(count, min(size, having) + 1)
    terms = log_choose(having, counts) + log_choose(total - having, size - counts) - log_choose(total, size)
    return float(np.exp(terms).sum())
