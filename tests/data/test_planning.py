from collections import Counter

import numpy as np
import pytest

from freetf import DataConfig
from freetf.data.config import SYNTHETIC_SEQ_LENS
from freetf.data.corpus import prepare
from freetf.data.synthetic import PLANNING_TASKS, apply_rules, passes_checks
from freetf.errors import UserError
from freetf.inference.probes import rules_covered, validity

RESULTS = ["314159", "951413", "141593", "931415", "425260", "203048", "685840", "131495"]


def corpus(task):
    return prepare(DataConfig(source="synthetic", task=task, seq_len=SYNTHETIC_SEQ_LENS[task]))


def test_the_checks_are_the_parities_of_their_message():
    texts = [text.removeprefix(">") for text in corpus("checks").validation_text()]
    assert all(map(passes_checks, texts)) and len(set(texts)) > 1500
    assert passes_checks("110000100100" + "abaaaaaaaaaa")  # the checks that hold bit 1
    for wrong in ("110000100101" + "abaaaaaaaaaa", "0" * 24, "0" * 12 + "a" * 11):
        assert not passes_checks(wrong)
    assert validity([texts[0], texts[0], texts[1], "0" * 24]) == {"valid": 0.75, "distinct_valid": 0.5}


def test_each_rule_is_as_likely_as_another():
    assert ["".join(map(str, row)) for row in apply_rules(np.array([[3, 1, 4, 1, 5, 9]]))[0]] == RESULTS
    used = Counter()
    for text in corpus("rules_filler").validation_text():
        results = apply_rules(np.array([[int(digit) for digit in text[:6]]]))[0].tolist()
        used[results.index([int(digit) for digit in text[-6:]])] += 1
        assert text[6] == ">" and set(text[7:11]) <= set("abcdefgh")
    assert len(used) == 8 and all(abs(count - 256) < 60 for count in used.values())


def test_pass_at_8_is_the_share_of_results_that_a_prompts_tries_cover():
    tries = [f"abcd{result}" for result in RESULTS] + [RESULTS[0]] * 6 + [RESULTS[5], "000000"]
    assert rules_covered(["314159>"] * 8 + ["AB314159>"] * 8, tries) == (8 + 2) / 16


@pytest.mark.parametrize(("task", "scored"), list(zip(PLANNING_TASKS, (24, 6, 10, 6, 10), strict=True)))
def test_what_follows_the_mark_is_scored_and_the_encoder_sees_it_all(task, scored):
    data = corpus(task)
    batch = data.validation()["synthetic"].batch([0])
    text, (tokens,), (targets,) = next(data.validation_text()), batch["tokens"], batch["targets"]
    assert data.tokenizer.decode(tokens.tolist()) == text
    assert data.tokenizer.decode(targets[targets >= 0].tolist()) == text.partition(">")[2]
    assert (targets >= 0).sum() == scored == batch["n_bytes"] and targets[-2] == tokens[-1]
    assert data.fingerprint["documents"] != corpus("paper").fingerprint["documents"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"source": "synthetic", "task": "sudoku"}, "one of paper, checks"),
        ({"source": "synthetic", "task": "checks"}, "data.seq_len=25"),
        ({"task": "checks"}, "needs data=synthetic"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(keys, cause):
    with pytest.raises(UserError, match=cause):
        DataConfig(**keys)
