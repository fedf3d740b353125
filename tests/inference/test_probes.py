import math
from statistics import fmean, stdev

import pytest

from freetf import FreeTransformer, FreeTransformerConfig
from freetf.data.synthetic import ALPHABET, SyntheticCorpus, synthetic_tokenizer
from freetf.errors import UserError
from freetf.inference import probes
from freetf.inference.probes import (
    MEASURES,
    noise_agreement,
    position_agreement,
    run_starts,
    synthetic_agreement,
    task_entropy,
)


def sample(start, run="KKKKKKKK", marks=()):
    body = list(("_" * start + run).ljust(64, "_"))
    for place in marks:
        body[place] = "!"
    return "K>" + "".join(body)


def tiny(vocab_size=None, latent_bits=4):
    sizes = {"d_model": 16, "n_layers": 2, "n_heads": 2, "d_ff": 32, "max_seq_len": 65}
    config = FreeTransformerConfig(vocab_size=vocab_size or len(ALPHABET), latent_bits=latent_bits, **sizes)
    return FreeTransformer(config).eval()


@pytest.fixture(scope="module")
def true_samples():
    return list(SyntheticCorpus().validation_text())


@pytest.mark.parametrize(
    ("text", "starts"),
    [
        (sample(0), [0]),
        (sample(56), [56]),
        (sample(10, marks=[3, 13, 40]), [10]),
        (sample(10, marks=[10]), [10]),
        (sample(10, marks=[9]), [10]),
        (sample(10, marks=[10, 18]), [10, 11]),
        (sample(10, marks=[8, 9, 16, 17]), [8, 9, 10]),
        (sample(10, "KKKKKKK"), []),
        (sample(10, "KKKKKKKKK"), []),
        (sample(10, "KKKK_KKK"), []),
        (sample(10, "QQQQQQQQ"), []),
        (sample(10, "KKKKKKKK____K"), []),
        (sample(10, "KKKKKKKK>"), []),
        (sample(10, ""), []),
        (sample(10)[:-1], []),
    ],
)
def test_run_starts_are_those_that_the_task_could_have_used(text, starts):
    assert run_starts(text) == starts


def test_position_agreement_counts_well_formed_pairs_within_a_group():
    group = [sample(10), sample(12, marks=[12]), sample(13), sample(10, "KKK")]
    assert position_agreement([group]) == pytest.approx(2 / 3)
    assert position_agreement([[sample(10)], [sample(10), sample(10, "KKK")]]) is None


def test_noise_agreement_is_the_share_of_marks_that_recur():
    group = [sample(0, marks=[20, 30, 40]), sample(5, marks=[20])]
    assert noise_agreement([group]) == 2 / 4
    assert noise_agreement([[sample(0), sample(5)]]) is None


def test_true_samples_are_well_formed_and_agree_by_chance(true_samples):
    groups = [true_samples[start : start + 8] for start in range(0, len(true_samples), 8)]
    assert all(map(run_starts, true_samples))
    assert noise_agreement(groups) == pytest.approx(1 / 16, abs=0.005)
    assert position_agreement(groups) == pytest.approx((5 * 57 - 6) / 57**2, abs=0.01)


def test_the_entropy_is_the_mean_surprise_of_true_samples(true_samples):
    def surprise(text):
        marks = text.count("!")
        return -math.log(len(run_starts(text)) / 57 * (1 / 16) ** marks * (15 / 16) ** (64 - marks))

    values = list(map(surprise, true_samples))
    assert abs(task_entropy() - fmean(values)) < 3 * stdev(values) / math.sqrt(len(values))
    # What noise leaves open about the start is too small to show above, so it is checked on its own.
    noise = -64 * (math.log(1 / 16) / 16 + math.log(15 / 16) * 15 / 16)
    left_open = fmean(math.log(len(run_starts(text))) for text in true_samples)
    assert noise + math.log(57) - task_entropy() == pytest.approx(left_open, abs=0.003)


def test_only_the_samples_of_a_same_group_share_their_latents(monkeypatch):
    used, generate = [], probes.generate

    def recording(*arguments, **options):
        completions = generate(*arguments, **options)
        used.append([tuple(completion.codes) for completion in completions])
        return completions

    monkeypatch.setattr(probes, "generate", recording)
    result = synthetic_agreement(tiny(), synthetic_tokenizer(), groups=2, size=3)
    same, different = used
    assert same == [same[0]] * 3 + [same[3]] * 3 and same[0] != same[3] and len(same[0]) == 65
    assert len(set(different)) == 6
    for group in result["samples"]["same"] + result["samples"]["different"]:
        assert len(set(group)) == 3 and len({text[:2] for text in group}) == 1
        assert {len(text) for text in group} == {66}


def test_a_baseline_is_measured_too_and_the_seed_decides():
    model, tokenizer = tiny(latent_bits=0), synthetic_tokenizer()
    first, again, other = (synthetic_agreement(model, tokenizer, groups=2, size=2, seed=s) for s in (0, 0, 1))
    assert first == again != other
    assert set(first) == {*MEASURES, "samples"}
    assert first["well_formed"] == 0 and first["same_position"] is None
    with pytest.raises(UserError, match="2 samples"):
        synthetic_agreement(model, tokenizer, size=1)
