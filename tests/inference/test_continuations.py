import itertools
import math

import pytest
import torch

from freetf import FreeTransformer, FreeTransformerConfig
from freetf.errors import UserError
from freetf.inference.continuations import ContinuationScorer
from freetf.model.latent import prior_codes
from freetf.model.rng import stream_key, uniform

VOCAB, WINDOW = 5, 8
PAIRS = [
    ([1], [2]),
    ([1], [2, 3, 0]),
    ([3, 1, 4, 0, 2], [1, 1]),
    ([3, 1, 4, 0, 2], [0]),
    ([2, 2, 0], [4, 3, 2, 1, 0]),
    ([1], [2, 3, 0]),
    ([0, 4], [4, 4]),
]


def build(bits):
    sizes = {"d_model": 32, "n_layers": 2, "n_heads": 2, "n_kv_heads": 1, "d_ff": 32}
    return FreeTransformer(
        FreeTransformerConfig(vocab_size=VOCAB, max_seq_len=WINDOW, latent_bits=bits, free_bits=8, **sizes)
    )


@pytest.fixture(scope="module")
def leaky():
    """Trained on noise with 8 free bits, so all it can learn is to pass the answer through the latent."""
    torch.manual_seed(0)
    model = build(8)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(200):
        text = torch.randint(VOCAB, (32, WINDOW))
        optimizer.zero_grad()
        model(text[:, :-1], text[:, 1:]).loss.backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def oracle(model, context, continuation, draws, seed=0):
    """The log-probability by whole passes, one draw at a time, with no cache and no padding."""
    tokens, n = torch.tensor([(context + continuation)[:-1]]), len(context)
    totals = []
    for draw in range(draws):
        key = stream_key(stream_key(seed, "context", context), draw)
        noise = uniform([key], tokens.shape[1], model.config.latent_bits)
        codes = torch.cat((model(tokens[:, :n], noise=noise[:, :n]).codes, prior_codes(noise[:, n:])), 1)
        log_p = model(tokens, codes=codes).logits[0, n - 1 :].log_softmax(-1)
        totals.append(log_p[range(len(continuation)), continuation].sum().item())
    return math.log(sum(map(math.exp, totals)) / draws)


def logs(scores):
    return [score.log_probability for score in scores]


@pytest.mark.parametrize("draws", [1, 6])
@pytest.mark.parametrize("length", [1, 2, 3])
def test_all_continuations_sum_to_one_though_the_latent_can_carry_the_answer(leaky, length, draws):
    text = torch.randint(VOCAB, (64, WINDOW))
    assert leaky(text[:, :-1], text[:, 1:]).ce[:, :-1].mean() < 0.5 * math.log(VOCAB)
    scorer = ContinuationScorer(leaky, draws, batch_size=64)
    endings = list(itertools.product(range(VOCAB), repeat=length))
    for context in ([2], [0, 3, 1], [1, 2, 3, 4] * 3):
        scores = scorer.scores([(context, ending) for ending in endings])
        assert sum(map(math.exp, logs(scores))) == pytest.approx(1, abs=1e-5)
        assert sum(score.is_greedy for score in scores) == 1


@pytest.mark.parametrize(("draws", "batch_size"), [(1, 1), (1, 8), (3, 2), (9, 1), (9, 8)])
def test_scores_equal_the_uncached_oracles_in_any_batching(leaky, draws, batch_size):
    scorer = ContinuationScorer(leaky, draws, batch_size, seed=7)
    expected = [oracle(leaky, *pair, draws, seed=7) for pair in PAIRS]
    assert logs(scorer.scores(PAIRS)) == pytest.approx(expected, abs=1e-4)
    assert logs(scorer.scores(PAIRS[::-2])) == pytest.approx(expected[::-2], abs=1e-4)


@pytest.mark.parametrize("draws", [1, 5])
def test_greedy_means_the_likeliest_token_of_the_averaged_distribution(leaky, draws):
    for context in ([1], [4, 0], [2, 2, 3], [0, 1, 2, 3]):
        best = []
        for _ in range(3):
            best.append(max(range(VOCAB), key=lambda token: oracle(leaky, context, [*best, token], draws)))
        pairs = [(context, best), (context, best[:2]), (context, [*best[:2], (best[2] + 1) % VOCAB])]
        assert [s.is_greedy for s in ContinuationScorer(leaky, draws).scores(pairs)] == [True, True, False]


def test_a_context_is_read_once_for_all_choices_and_draws(leaky):
    read = []
    with leaky.blocks[0].register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[:2])):
        ContinuationScorer(leaky, draws=4).scores([([1, 2, 3, 4, 0], [token, 1]) for token in range(VOCAB)])
    assert read == [(1, 5), (VOCAB, 1)]


def test_a_long_context_is_cut_alike_for_its_choices(leaky):
    context, choices = [1, 2, 3, 4, 0] * 3, ([1], [2, 3], [4, 0, 1, 2])
    scores = ContinuationScorer(leaky, draws=2).scores([(context, choice) for choice in choices])
    assert logs(scores) == pytest.approx([oracle(leaky, context[-5:], c, 2) for c in choices], abs=1e-4)


def test_continuations_of_no_tokens_and_of_more_than_a_window(leaky):
    text = [1, 2, 3, 4, 0, 2, 4, 1, 3, 0, 0]
    empty, long = ContinuationScorer(leaky).scores([([1], []), (text[:1], text[1:])])
    parts = [(text[:1], text[1:5]), (text[:5], text[5:9]), (text[2:9], text[9:])]
    assert empty == (0, True)
    assert long.log_probability == pytest.approx(sum(oracle(leaky, *part, 1) for part in parts), abs=1e-4)


def test_the_baseline_is_exact_whatever_the_draws():
    model = build(0)
    scorer = ContinuationScorer(model, draws=4)
    expected = [oracle(model, *pair, 1) for pair in PAIRS]
    assert logs(scorer.scores(PAIRS)) == pytest.approx(expected, abs=1e-5)
    assert scorer.bounds(PAIRS) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("context", [[2], [0, 3, 1]])
def test_bounds_charge_the_kl_and_so_sum_to_less_than_one(leaky, context):
    pairs = [(context, ending) for ending in itertools.product(range(VOCAB), repeat=3)]
    assert 0 < sum(map(math.exp, ContinuationScorer(leaky, draws=4, batch_size=64).bounds(pairs))) < 1


def test_bounds_do_not_depend_on_batching(leaky):
    alone = [ContinuationScorer(leaky, draws=2).bounds([pair])[0] for pair in PAIRS]
    assert ContinuationScorer(leaky, draws=2).bounds(PAIRS) == pytest.approx(alone, abs=1e-3)


@pytest.mark.parametrize("context", [[2], [0, 3, 1]])
def test_filtered_continuations_sum_to_one_in_any_batching(leaky, context):
    pairs = [(context, ending) for ending in itertools.product(range(VOCAB), repeat=3)]
    scores = ContinuationScorer(leaky, batch_size=256, particles=6).scores(pairs)
    assert sum(map(math.exp, logs(scores))) == pytest.approx(1, abs=1e-5)
    assert sum(score.is_greedy for score in scores) == 1
    mixed = ContinuationScorer(leaky, batch_size=4, particles=6).scores([*pairs[::25], ([4] * 4, [1] * 5)])
    assert logs(mixed[:-1]) == pytest.approx(logs(scores[::25]), abs=1e-4)


def test_filtering_keeps_the_contexts_draws_and_beats_averaging_on_a_long_continuation(leaky):
    short = [([3, 1, 4], [token]) for token in range(VOCAB)]
    assert ContinuationScorer(leaky, particles=8).scores(short) == ContinuationScorer(leaky, 8).scores(short)
    pairs = [([1], text) for text in torch.randint(VOCAB, (24, 6)).tolist()]
    many, filtered, averaged = (
        torch.tensor(logs(ContinuationScorer(leaky, batch_size=256, **options).scores(pairs)))
        for options in ({"particles": 512}, {"particles": 32}, {"draws": 32})
    )
    assert (filtered - many).abs().mean() < (averaged - many).abs().mean() / 2
    # Where averaging can be afforded, the two agree.
    three = [([1], [2, 0, 3])]
    by_draws = logs(ContinuationScorer(leaky, 20_000).scores(three))
    assert logs(ContinuationScorer(leaky, particles=4000).scores(three)) == pytest.approx(by_draws, abs=0.2)


def test_bad_input_is_refused():
    model = build(0)
    with pytest.raises(UserError, match="only one of the two"):
        ContinuationScorer(model, draws=2, particles=4)
    with pytest.raises(UserError, match="draws must be"):
        ContinuationScorer(model, draws=0)
    with pytest.raises(UserError, match="context is empty"):
        ContinuationScorer(model).scores([([], [1])])
    with pytest.raises(UserError, match="outside 0 to 4"):
        ContinuationScorer(model).scores([([1], [VOCAB])])
