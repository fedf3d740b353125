"""Generation and scoring with a model that has modes, against whole passes with each code."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from freetf import generate
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.inference.continuations import ContinuationScorer
from freetf.inference.steering import Steering, encode_latents
from tests.tiny import SHARES, modes_model, tiny_model

TOKENIZER = byte_tokenizer()
PROMPTS = ["a", "hello", "hello world"]


@pytest.fixture
def model():
    return modes_model()


def run(model, prompts=PROMPTS, **options):
    usual = {"max_new_tokens": 6, "seed": 0, "stop_at_eos": False}
    return generate(model, TOKENIZER, prompts, **usual | options)


@torch.no_grad()
def log_probs(model, ids, code):
    """Each position's next-token distribution (T, vocab) under one code, from one pass with no cache."""
    tokens = torch.tensor([ids])
    return model(tokens, codes=torch.full_like(tokens, code)).logits[0].log_softmax(1)


def mixture(model, context, continuation):
    """The continuation's log-probability, and the likeliest token at each of its places."""
    each = torch.stack([log_probs(model, [*context, *continuation], code) for code in range(4)])
    weights, likeliest = torch.tensor(SHARES, dtype=torch.float64), []
    for place, token in enumerate(continuation, len(context) - 1):
        likeliest.append((weights @ each[:, place].exp()).argmax().item())
        weights = weights * each[:, place, token].exp()
    return math.log(weights.sum()), likeliest


@pytest.mark.parametrize("strength", [1, 0, 2.5])
def test_a_sample_is_what_its_code_writes_at_that_strength(model, strength):
    samples = run(model, code=[3, 0, 2], strength=strength, temperature=0)
    assert [(sample.code, sample.codes) for sample in samples] == [(3, []), (0, []), (2, [])]
    with torch.no_grad():
        mean = model.modes.weight.mean(0)
        model.modes.weight.copy_(mean + strength * (model.modes.weight - mean))
    for prompt, sample in zip(PROMPTS, samples, strict=True):
        best = log_probs(model, [*prompt.encode(), *sample.tokens[:-1]], sample.code)[len(prompt) - 1 :].max(
            1
        )
        assert best.indices.tolist() == sample.tokens
        assert best.values.tolist() == pytest.approx(sample.log_probs)


def test_codes_differ_and_may_be_given_in_any_form(model):
    samples = run(model, ["a"] * 4, code=range(4), temperature=0)
    assert len({sample.text for sample in samples}) == 4
    assert run(model, ["a"] * 4, code=torch.arange(4), temperature=0) == samples
    assert run(model, ["a"] * 2, code=torch.tensor(2).numpy(), temperature=0) == [samples[2]] * 2


def test_samples_draw_their_codes_from_the_prior_whatever_the_batch(model):
    counts = Counter(sample.code for sample in run(model, ["a"] * 2000, max_new_tokens=1))
    assert [counts[code] / 2000 for code in range(4)] == pytest.approx(SHARES, abs=0.03)
    prompts = [str(10**n) for n in range(8)]
    drawn = run(model, prompts)
    codes = [sample.code for sample in drawn]
    assert drawn == [run(model, prompt)[0] for prompt in prompts] == run(model, prompts, code=codes)
    assert [sample.code for sample in run(model, prompts, code=[3] + [None] * 7)] == [3, *codes[1:]]
    assert [sample.code for sample in run(model, prompts, seed=1)] != codes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"code": 4}, "no code 4: give a number from 0 to 3"),
        ({"code": [0, -1, 0]}, "no code -1"),
        ({"code": 1.5}, "no code 1.5"),
        ({"code": "012"}, "no code '012'"),
        ({"code": True}, "no code True"),
        ({"code": [1]}, "1 codes for 3 prompts"),
        ({"strength": math.nan}, "finite"),
        ({"steering": Steering(codes=torch.zeros(1, 4).numpy())}, "give code="),
        ({"steering": Steering(pins={0: 1})}, "give code="),
    ],
)
def test_a_wrong_choice_is_refused(model, options, words):
    with pytest.raises(UserError, match=words):
        run(model, **options)


def test_what_is_for_another_kind_of_model_is_refused(model):
    for bits in (0, 6):
        other = tiny_model(vocab_size=257, latent_bits=bits)
        assert run(other)[0].code is None
        for options in ({"code": 0}, {"strength": 2}):
            with pytest.raises(UserError, match="latent_posterior=exact"):
                run(other, **options)
    with pytest.raises(UserError, match="no encoder"):
        encode_latents(model, TOKENIZER, "abc")
    for options in ({"draws": 2}, {"particles": 4}):
        with pytest.raises(UserError, match="scored exactly"):
            ContinuationScorer(model, **options)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_scores_and_bounds_are_the_exact_mixture(model, batch_size):
    contexts = [list(prompt.encode()) for prompt in PROMPTS]
    pairs = [(context, [7] * length) for context in contexts for length in (1, 4)]
    for context in contexts:
        greedy = []
        for _ in range(4):
            greedy.append(mixture(model, context, [*greedy, 0])[1][-1])
        samples = run(model, [context] * 4, code=range(4), temperature=0, max_new_tokens=4)
        pairs += [(context, ids) for ids in (greedy, greedy[:1], *(sample.tokens for sample in samples))]
    expected = [mixture(model, *pair) for pair in pairs]
    scorer = ContinuationScorer(model, batch_size=batch_size)
    scores, flags = zip(*scorer.scores(pairs), strict=True)
    assert scores == pytest.approx([total for total, _ in expected])
    assert scorer.bounds(pairs) == pytest.approx(scores)
    assert list(flags) == [ids == best for (_, ids), (_, best) in zip(pairs, expected, strict=True)]
    assert 6 <= sum(flags) <= 9  # of the codes' own greedy answers, at most one is the mixture's


def test_the_harness_scores_the_mixture_with_a_code_for_each_window(model):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance

    from freetf.inference.harness import HarnessModel

    adapter, text = HarnessModel(model, TOKENIZER, max_length=4), list(b"abcdefghij")
    ((score, _),) = adapter.loglikelihood([Instance("loglikelihood", {}, ("ab", "cde"), 0)])
    assert score == pytest.approx(mixture(model, text[:2], text[2:5])[0])
    windows = [([256], text[:4]), (text[3:4], text[4:8]), (text[5:8], text[8:])]
    (rolling,) = adapter.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, ("abcdefghij",), 0)])
    assert rolling == pytest.approx(sum(mixture(model, *window)[0] for window in windows))


@pytest.mark.parametrize("prompt", ["hi", [104, 105]])
def test_training_logs_each_codes_greedy_sample(model, prompt):
    from lightning.pytorch import Trainer

    from freetf.lightning.callbacks import Samples

    trainer, logged = Trainer(accelerator="cpu", logger=False), Samples(TOKENIZER, prompt, max_new_tokens=6)
    logged.on_validation_end(trainer, SimpleNamespace(model=model, val_metrics={"nll": 1.0}))
    samples = run(model, ["hi"] * 4, code=range(4), temperature=0)
    assert logged.text == "hi" + "".join(f"\n[code {sample.code}] {sample.text}" for sample in samples)
