"""Several answers to each prompt, scored against its references: quality, sameness and coverage."""

import itertools
import math
import unicodedata
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from freetf.errors import UserError

Texts = Sequence[Sequence[str]]  # a list for each prompt

MEANINGS = {
    "bleu": "quality: BLEU of all answers against their prompt's references",
    "sameness": "BLEU between a prompt's answers; lower is more varied",
    "coverage": "each reference's best chrF among the answers",
}


def score_answers(answers: Texts, references: Texts, bleu_tokenizer: str = "13a") -> dict[str, Any]:
    """`bleu`, `sameness` and `coverage`, from 0 to 100, with their standard errors over prompts in `stderr`.

    `prompt_coverage` lists each prompt's coverage, whose mean is `coverage`. Without a second answer to any
    prompt there is no `sameness`, and for a single prompt the errors are None.
    """
    _check(answers, references)
    bleu, chrf = BLEU(tokenize=bleu_tokenizer, effective_order=True), CHRF()
    quality, sameness, coverage = [], [], []
    for given, wanted in zip(map(_composed, answers), map(_composed, references), strict=True):
        quality.append(_counts(bleu, ((answer, wanted) for answer in given)))
        sameness.append(_counts(bleu, ((a, [b]) for a, b in itertools.permutations(given, 2))))
        coverage.append(fmean(max(chrf.sentence_score(a, [one]).score for a in given) for one in wanted))
    scores = {"bleu": _corpus_bleu(np.array(quality))}
    if any(len(given) > 1 for given in answers):
        scores["sameness"] = _corpus_bleu(np.array(sameness))
    error = stdev(coverage) / math.sqrt(len(coverage)) if len(coverage) > 1 else None
    scores["coverage"] = fmean(coverage), error
    return {
        **{name: value for name, (value, _) in scores.items()},
        "stderr": {name: error for name, (_, error) in scores.items()},
        "prompt_coverage": coverage,
    }


def _check(answers: Texts, references: Texts) -> None:
    if len(answers) != len(references) or len(answers) == 0:
        raise UserError(
            f"there are answers to {len(answers)} prompts and references for {len(references)}: "
            "give both for the same prompts, at least one."
        )
    for name, lists in (("answers", answers), ("references", references)):
        for i, texts in enumerate(lists):
            if not (isinstance(texts, list | tuple) and texts and all(isinstance(x, str) for x in texts)):
                raise UserError(
                    f"{name}[{i}] is {texts!r:.40}: give each prompt a list of one or more texts."
                )


def _composed(texts: Sequence[str]) -> list[str]:
    """The texts in Unicode's NFC, so that an accent matches however it was saved."""
    return [unicodedata.normalize("NFC", text) for text in texts]


def _counts(bleu: BLEU, cases: Iterable[tuple[str, Sequence[str]]]) -> np.ndarray:
    """The sums (10,) that BLEU is made of: matched and all n-grams of each order, and the two lengths."""
    scores = (bleu.sentence_score(answer, references) for answer, references in cases)
    rows = [[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in scores]
    return np.array(rows, dtype=np.int64).reshape(-1, 10).sum(0)


def _corpus_bleu(counts: np.ndarray) -> tuple[float, float | None]:
    """The BLEU of all prompts' counts (prompts, 10), and its standard error.

    BLEU is no mean over prompts, so the error is the jackknife's. sacrebleu's own bootstrap would take a
    prompt's answers for independent.
    """

    def score(sums: np.ndarray) -> float:
        *ngrams, length, wanted = sums.tolist()
        # Without the effective order, answers of fewer than four words would score 0 even if right.
        return BLEU.compute_bleu(ngrams[:4], ngrams[4:], length, wanted, "exp", effective_order=True).score

    total = counts.sum(0)
    without_one = [score(total - row) for row in counts]
    return score(total), float(np.std(without_one) * math.sqrt(len(counts) - 1)) if len(counts) > 1 else None
