"""The benchmark of GSM8K's styles: its split and its measure."""

import pytest
import torch

from benchmarks.styles import HELD_OUT, agreement, split


def test_no_held_out_question_is_trained_on_in_either_style():
    training, held_out = split([((i, 0), (i, 1)) for i in range(1000)], socratic=0.2, seed=0)
    assert sorted(question for question, _ in training + held_out) == list(range(1000))
    assert [style for _, style in held_out] == [0, 1] * (HELD_OUT // 2)
    assert sum(style for _, style in training) / len(training) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize(("socratic", "expected"), [(0.5, (0.85, [0, 1])), (0.2, (0.5, [0, 0]))])
def test_a_code_has_the_style_that_is_commonest_in_it_at_the_training_shares(socratic, expected):
    found, styles = agreement(torch.tensor([[7.0, 0], [3, 10]]), socratic)
    assert (round(found, 4), styles) == expected
