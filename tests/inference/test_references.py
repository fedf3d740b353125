import random
from statistics import fmean, stdev

import pytest
import sacrebleu

from freetf.errors import UserError
from freetf.inference.references import score_answers


def sentences(rng, count):
    words = ["the", "a", "cat", "dog", "sat", "ran"][: rng.randint(2, 6)]
    return [" ".join(rng.choices(words, k=rng.randint(4, 9))) for _ in range(count)]


def corpus(seed, prompts):
    rng = random.Random(seed)
    return [sentences(rng, 3) for _ in range(prompts)], [sentences(rng, 1 + i % 3) for i in range(prompts)]


def test_the_scores_are_those_of_sacrebleus_own_corpus_functions():
    answers, references = corpus(0, 12)
    scores = score_answers(answers, references)
    flat = [answer for given in answers for answer in given]
    columns = [[[*wanted, None, None][i] for wanted in references for _ in range(3)] for i in range(3)]
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(flat, columns).score)
    others = [given[(i + shift) % 3] for shift in (1, 2) for given in answers for i in range(3)]
    assert scores["sameness"] == pytest.approx(sacrebleu.corpus_bleu(flat * 2, [others]).score)
    best = [
        fmean(max(sacrebleu.corpus_chrf([answer], [[one]]).score for answer in given) for one in wanted)
        for given, wanted in zip(answers, references, strict=True)
    ]
    assert scores["prompt_coverage"] == pytest.approx(best) and scores["coverage"] == pytest.approx(
        fmean(best)
    )


def test_the_errors_are_the_spread_over_fresh_prompts_and_copied_answers_do_not_shrink_them():
    found = [score_answers(*corpus(seed, 16)) for seed in range(30)]
    for name in ("bleu", "sameness", "coverage"):
        spread = stdev(scores[name] for scores in found)
        assert fmean(scores["stderr"][name] for scores in found) == pytest.approx(spread, rel=0.3)
    answers, references = corpus(0, 16)
    copied = score_answers([given * 2 for given in answers], references)
    assert copied["stderr"]["bleu"] == pytest.approx(found[0]["stderr"]["bleu"])


def test_short_empty_single_accented_and_chinese_answers():
    both = score_answers([["yes", "no"]], [["no", "yes"]])
    assert [both[name] for name in ("bleu", "sameness", "coverage")] == pytest.approx([100, 0, 100])
    assert set(both["stderr"].values()) == {None}
    one = score_answers([["yes", "yes"]], [["no", "yes"]])
    assert [one[name] for name in ("bleu", "sameness", "coverage")] == pytest.approx([100, 100, 50])
    empty = score_answers([[""], [""]], [["a"], ["b"]])
    assert (empty["bleu"], empty["coverage"]) == (0, 0) and "sameness" not in empty
    assert score_answers([["caf\xe9"]], [["cafe\u0301"]])["coverage"] == 100
    assert score_answers([["今天天气很好"]], [["今天天气不好"]], bleu_tokenizer="zh")["bleu"] > 40


@pytest.mark.parametrize(
    ("answers", "references"),
    [([], []), ([["a"]], []), (["ab"], [["a"]]), ([["a"]], ["ab"]), ([["a"]], [[]]), ([[None]], [["a"]])],
)
def test_anything_but_a_list_of_texts_for_each_prompt_is_refused(answers, references):
    with pytest.raises(UserError, match="give"):
        score_answers(answers, references)
