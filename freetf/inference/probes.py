"""Probes of the synthetic tasks: what the latent fixes in samples, and how well they solve the task."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations, permutations
from statistics import fmean
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from freetf.data.synthetic import (
    BLANK,
    DIGITS,
    LENGTH,
    LETTERS,
    MARK,
    NOISE,
    NOISE_RATE,
    PLANNING_TASKS,
    RULES,
    RUN_LENGTH,
    SEPARATOR,
    apply_rules,
    passes_checks,
)
from freetf.errors import UserError
from freetf.inference.generation import generate
from freetf.inference.steering import Steering
from freetf.model.latent import prior_codes
from freetf.model.rng import stream_key, uniform
from freetf.model.transformer import FreeTransformer

MEASURES = (
    "well_formed",
    "same_position",
    "different_position",
    "same_noise",
    "different_noise",
    "noise_rate",
)
NEAR = 2  # places by which the starts of two runs may differ and still agree
SHOWN_GROUPS = 4
STARTS = LENGTH - RUN_LENGTH + 1

Group = Sequence[str]  # samples with their prompt, as in "K>__!_KKKKKKKK___"


def synthetic_agreement(
    model: FreeTransformer, tokenizer: Tokenizer, *, groups: int = 64, size: int = 8, seed: int = 0
) -> dict[str, Any]:
    """The agreement within `groups` groups of `size` samples, with shared latents and with their own.

    All latents come from the prior, the prompt's too. Returns the MEASURES, each a share, or None if there
    is nothing to count; and under "samples" the first few groups of each kind, "same" and "different".
    """
    if groups < 1 or size < 2:
        raise UserError(f"agreement needs at least 1 group of 2 samples, not {groups} of {size}.")
    if model.config.has_modes:
        raise UserError("agreement is measured on a latent at each position: for modes, use `freetf codes`.")
    same, different = (_draw(model, tokenizer, groups, size, seed, shared) for shared in (True, False))
    samples = [sample for group in same + different for sample in group]
    return {
        "well_formed": sum(bool(run_starts(sample)) for sample in samples) / len(samples),
        "same_position": position_agreement(same),
        "different_position": position_agreement(different),
        "same_noise": noise_agreement(same),
        "different_noise": noise_agreement(different),
        "noise_rate": fmean(sample.count(NOISE) / LENGTH for group in different for sample in group),
        "samples": {"same": same[:SHOWN_GROUPS], "different": different[:SHOWN_GROUPS]},
    }


def _draw(
    model: FreeTransformer, tokenizer: Tokenizer, groups: int, size: int, seed: int, shared: bool
) -> list[Group]:
    """Groups of samples for one prompt each, which have the same latents if `shared`."""
    rows, kind = range(groups * size), "same" if shared else "different"
    # Steps of 7 visit every letter, and give neighbouring groups letters that look unalike.
    prompts = [LETTERS[(10 + 7 * (row // size)) % len(LETTERS)] + SEPARATOR for row in rows]
    bits, tokens = model.config.latent_bits, stream_key(seed, kind)
    keys = [stream_key(seed, kind, row // size if shared else row) for row in rows]
    complete = partial(generate, model, tokenizer, max_new_tokens=LENGTH)
    if model.config.latent_prior == "uniform" or not bits:
        codes = prior_codes(uniform(keys, LENGTH + 1, bits)).tolist() if bits else None
        completions = complete(prompts, seed=tokens, steering=Steering(prior_prompt=True, codes=codes))
    else:  # a learned prior depends on the text, so a group shares the noise that it draws with
        completions = [
            completion
            for row in rows[::size]
            for completion in complete(
                prompts[row : row + size], seed=keys[row], steering=Steering(shared=shared, prior_prompt=True)
            )
        ]
    samples = [prompt + completion.text for prompt, completion in zip(prompts, completions, strict=True)]
    return [samples[start : start + size] for start in rows[::size]]


def run_starts(sample: str) -> list[int]:
    """Every place where the task could have started this sample's run; none if it is malformed.

    There are several when noise lies next to the run, or hides one of its ends.
    """
    letter, body = sample[0], sample[2:]
    if len(body) != LENGTH:
        return []
    return [
        start
        for start in range(STARTS)
        if set(body[start : start + RUN_LENGTH]) <= {letter, NOISE}
        and set(body[:start] + body[start + RUN_LENGTH :]) <= {BLANK, NOISE}
    ]


def position_agreement(groups: Sequence[Group]) -> float | None:
    """The share of pairs of well-formed samples in a group whose runs start within NEAR places.

    A start that noise leaves open counts as the mean of its possible places.
    """
    places = [[sum(found) / len(found) for found in map(run_starts, group) if found] for group in groups]
    agree = [abs(a - b) <= NEAR for group in places for a, b in combinations(group, 2)]
    return sum(agree) / len(agree) if agree else None


def noise_agreement(groups: Sequence[Group]) -> float | None:
    """The share of one sample's noise marks that another sample of its group has in the same place."""
    marks = [[{i for i, char in enumerate(sample) if char == NOISE} for sample in group] for group in groups]
    pairs = [pair for group in marks for pair in permutations(group, 2)]
    total = sum(len(a) for a, _ in pairs)
    return sum(len(a & b) for a, b in pairs) / total if total else None


def task_entropy() -> float:
    """The entropy of a sequence given its prompt, in nats: no `nll` is lower, but for chance.

    It is that of the noise and the start, less what a sequence leaves open about the start. Another start
    fits exactly when noise covers every place at which the two runs differ.
    """
    p = NOISE_RATE
    noise = -LENGTH * (p * math.log(p) + (1 - p) * math.log(1 - p))

    def shifts(room: int) -> list[float]:
        """The chance that the run can move exactly 0, 1, ... places one way: each takes two more marks."""
        # Moves both ways share no mark unless noise hides the whole run, which adds under 1e-8 nats.
        at_least = [p ** (2 * k) for k in range(room + 1)]
        return [a - b for a, b in zip(at_least, [*at_least[1:], 0.0], strict=True)]

    left_open = sum(
        a * b * math.log(1 + left + right)
        for start in range(STARTS)
        for left, a in enumerate(shifts(start))
        for right, b in enumerate(shifts(STARTS - 1 - start))
    )
    return noise + math.log(STARTS) - left_open / STARTS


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
