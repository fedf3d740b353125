"""How well a model's samples solve the tasks of data/planning.py."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from freetf.data.planning import DIGITS, MARK, PLANNING_TASKS, RULES, apply_rules, passes_checks
from freetf.inference.generation import generate
from freetf.model.transformer import FreeTransformer


def complete(
    model: FreeTransformer, tokenizer: Tokenizer, task: str, prompts: Sequence[str], **options: Any
) -> list[str]:
    """The characters that the task scores after each prompt. `options` are `generate`'s."""
    found = generate(model, tokenizer, prompts, max_new_tokens=PLANNING_TASKS[task].scored, **options)
    return [completion.text for completion in found]


def validity(samples: Sequence[str]) -> dict[str, float]:
    """The share of samples that pass their checks, and that share with repeats counted once."""
    valid = [sample for sample in samples if passes_checks(sample)]
    return {"valid": len(valid) / len(samples), "distinct_valid": len(set(valid)) / len(samples)}


def rules_covered(prompts: Sequence[str], samples: Sequence[str]) -> float:
    """pass@8: the share of the eight rules' results that a prompt's eight consecutive samples end in."""
    shares = []
    for first in range(0, len(prompts), RULES):
        digits = np.array([[int(digit) for digit in prompts[first].removesuffix(MARK)[-DIGITS:]]])
        tried = {sample[-DIGITS:] for sample in samples[first : first + RULES]}
        shares.append(fmean("".join(map(str, result)) in tried for result in apply_rules(digits)[0]))
    return fmean(shares)
