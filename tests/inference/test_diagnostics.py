import math
import random
from types import SimpleNamespace

import pytest
import torch

from freetf import BinaryMapper, FreeTransformerConfig, generate
from freetf.data.tokenizer import byte_tokenizer
from freetf.data.windows import IGNORE
from freetf.errors import UserError
from freetf.inference import diagnostics
from freetf.inference.diagnostics import (
    describe_bits,
    diversity_and_quality,
    latent_reach,
    redraw_one_latent,
    token_gains,
)
from freetf.inference.likelihood import WindowScorer
from freetf.model.latent import BitDistributions
from freetf.model.transformer import Output
from tests.tiny import tiny_model

BYTES = byte_tokenizer()
A, B = BYTES.encode("ab").ids
TEXT = "".join(random.Random(0).choices("ab", k=64 * 24 + 1))
WORTH = math.log(9) / 2  # a random bit is wrong half of the time, and then costs log(0.9 / 0.1)


class Planted:
    """Bit 1 tells whether the token `lag` places later is an "a", and the decoder trusts it 9 times in 10.

    Bit 0 is a fair coin, and bit 2 is always on; the decoder ignores both.
    """

    config = FreeTransformerConfig(latent_bits=3, max_seq_len=64)
    device, mapper, norm = torch.device("cpu"), BinaryMapper(3, 1), torch.nn.RMSNorm(1)

    def __init__(self, lag):
        self.shift = lag - 1

    def __call__(self, tokens, targets, codes=None, noise=None, draws=1):
        is_a = (targets == A).repeat_interleave(draws, 0)
        logits = torch.zeros(*is_a.shape, 3)
        logits[..., 1], logits[..., 2] = torch.where(is_a.roll(-self.shift, 1), 30, -30), 30
        codes = self.mapper.draw(logits, noise) if codes is None else codes
        ce = -torch.where((codes.roll(self.shift, 1) & 2).bool() == is_a, 0.9, 0.1).log()
        ce[:, : self.shift] = math.log(2)
        kl, bits = torch.full_like(ce, 2 * math.log(2)), BitDistributions(logits, None, None)
        return Output(codes, kl, logits, ce=ce, charged=torch.ones_like(is_a), distributions=bits)


class Rows:
    def __init__(self, **tensors):
        self.tensors = tensors

    def __len__(self):
        return len(self.tensors["tokens"])

    def batch(self, indices):
        return {name: values[list(indices)] for name, values in self.tensors.items()}


def awkward_rows():
    """With an unscored prompt, padding, and two documents."""
    ids = torch.randint(40, (5, 41))
    targets, mask, documents = (
        ids[:, 1:].clone(),
        torch.ones(5, 40, dtype=torch.bool),
        torch.zeros(5, 40).long(),
    )
    targets[0, :9], mask[1, 25:], documents[2:, 20:] = IGNORE, False, 1
    return Rows(
        tokens=ids[:, :-1], targets=targets.masked_fill(~mask, IGNORE), mask=mask, documents=documents
    )


@pytest.mark.parametrize("lag", [1, 5, 32])
def test_reach_finds_a_planted_distance(lag):
    reach = latent_reach(Planted(lag), BYTES, TEXT, draws=20)
    assert reach.mean_distance == pytest.approx(lag)
    assert abs(reach.rise[lag - 1] - WORTH) < 3 * reach.stderr[lag - 1] < 0.3
    assert reach.rise[: lag - 1] + reach.rise[lag:] == [0] * 31


def test_a_latent_that_the_decoder_ignores_has_no_reach_and_a_short_text_no_far_distances():
    model = tiny_model(vocab_size=BYTES.get_vocab_size())
    torch.nn.init.zeros_(model.table.weight)
    reach = latent_reach(model, BYTES, "short")
    assert reach.mean_distance == 0 and reach.stderr == [None] * 32
    assert reach.rise == pytest.approx([0] * 4 + [None] * 28, abs=1e-6)


@torch.no_grad()
def test_a_redrawn_latent_is_followed_to_the_scored_targets_of_its_own_document():
    model, inputs = tiny_model(), awkward_rows().batch(range(5))
    out, noise = model(**inputs), torch.rand(5, 40, 7)
    places = [3, 22, 15, 20, 1]
    noise[range(5), places, -1], noise[1, 30, -1] = 2, 3  # padding is never chosen
    rise, counted = redraw_one_latent(model, inputs, out, noise)
    for row, (place, first, end) in enumerate(
        zip(places, (9, 22, 15, 20, 1), (35, 25, 20, 40, 20), strict=True)
    ):
        codes = out.codes.clone()
        codes[row, place] = sum(2**bit for bit in range(6) if noise[row, place, bit] < 0.5)
        expected = (model(**inputs, codes=codes).ce - out.ce)[row, first:end]
        assert counted[row].nonzero().flatten().tolist() == list(range(first - place, end - place))
        assert rise[row][counted[row].bool()] == pytest.approx(expected) and expected.abs().max() > 0
        assert not rise[row][counted[row] == 0].any()


def test_validations_reach_is_one_trial_a_window_in_any_batches(monkeypatch):
    monkeypatch.setattr(diagnostics, "FAINT_RISE", -math.inf)  # an untrained latent is as likely to harm
    model, rows = tiny_model(), awkward_rows()
    with torch.no_grad():
        scorer, indices = WindowScorer(model, reach=True), range(len(rows))
        together = scorer.score(rows.batch(indices), indices)
        parts = [scorer.score(rows.batch([i]), [i]) for i in indices]
    alone = {name: torch.cat([part[name] for part in parts]) for name in together}
    assert torch.allclose(alone["rise"], together["rise"], atol=1e-6)
    expected = latent_reach(model, BYTES, [rows.batch([0, 1]), rows.batch([2, 3, 4])], draws=1)
    rise = alone["rise"].sum(0) / alone["rise_targets"].sum(0)
    assert rise.nan_to_num().tolist() == pytest.approx([value or 0 for value in expected.rise], abs=1e-6)

    ids = torch.tensor(BYTES.encode(TEXT).ids)
    planted = {"a": Rows(tokens=ids[:-1].view(-1, 64), targets=ids[1:].view(-1, 64))}
    assert WindowScorer(Planted(4), reach=True).metrics(planted, {"a": 1})["reach"] == pytest.approx(4)
    assert "reach" not in WindowScorer(tiny_model(latent_bits=0), reach=True).metrics({"a": rows}, {"a": 1})


def test_bits_are_told_apart_by_their_gain_and_not_by_their_kl():
    coin, telling, constant = describe_bits(Planted(1), BYTES, TEXT, top=3)
    assert abs(telling.gain - WORTH) < 3 * telling.stderr < 0.15
    assert (coin.gain, coin.kl_bits, coin.on) == pytest.approx((0, 0, 0.5), abs=1e-6)
    assert (constant.gain, constant.kl_bits, constant.on) == pytest.approx((0, 1, 1))
    assert telling.on_tokens == [("a", pytest.approx(1))] and telling.off_tokens == [("b", pytest.approx(0))]
    assert coin.on_tokens == coin.off_tokens == []
    assert [after[0] for _, after in telling.on_contexts + telling.off_contexts] == list("aaabbb")
    assert all(before + after in TEXT for before, after in telling.on_contexts)


def test_a_token_gains_only_where_a_latent_tells_it():
    (pieces,) = token_gains(Planted(3), BYTES, TEXT[:12], draws=400)
    assert "".join(piece.text for piece in pieces) == TEXT[:12]
    assert [piece.gain for piece in pieces] == pytest.approx([None, 0, 0] + [WORTH] * 9, abs=0.2)


@pytest.mark.parametrize("padding", [0, 3])
def test_a_token_gets_the_kl_of_the_position_before_it_and_characters_stay_whole(padding):
    model, ids = tiny_model(vocab_size=BYTES.get_vocab_size()), BYTES.encode("ab€c").ids
    batch = {
        "tokens": torch.tensor([ids[:-1] + [0] * padding]),
        "targets": torch.tensor([[IGNORE, *ids[2:]] + [IGNORE] * padding]),
        "mask": torch.tensor([[True] * 5 + [False] * padding]),
    }
    kl = (model(torch.tensor([ids[:-1]])).kl[0] / math.log(2)).tolist()
    texts, gains, kls = zip(*token_gains(model, BYTES, [batch])[0], strict=True)
    assert texts == ("a", "b", "€", "c") and [gain is None for gain in gains] == [True, True, False, False]
    assert kls == pytest.approx([None, kl[0], sum(kl[1:4]), kl[4]], abs=1e-5)


def test_diversity_and_quality_count_trigrams(monkeypatch):
    samples = [SimpleNamespace(text=text, tokens=BYTES.encode(text).ids) for text in ("abcd", "abcx")]
    monkeypatch.setattr(diagnostics, "generate", lambda *_, **__: samples)
    (scores,) = diversity_and_quality(Planted(1), BYTES, "zabcd", temperatures=[1], samples=2)
    assert (scores.diversity, scores.quality, scores.examples) == (3 / 4, 3 / 4, ["abcd", "abcx"])


@pytest.mark.parametrize("latent_bits", [0, 6])
def test_greedy_samples_differ_only_with_a_latent(latent_bits):
    model = tiny_model(vocab_size=BYTES.get_vocab_size(), latent_bits=latent_bits)
    greedy, warm = diversity_and_quality(model, BYTES, TEXT[:20], temperatures=[0, 1], samples=4, length=6)
    assert (len(set(greedy.examples)) > 1) == (greedy.diversity > 1 / 4) == bool(latent_bits)
    expected = generate(model, BYTES, [TEXT[:8]] * 4, max_new_tokens=6, seed=0, stop_at_eos=False)
    assert warm.examples == [completion.text for completion in expected]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: latent_reach(tiny_model(latent_bits=0), BYTES, TEXT), "no latent"),
        (lambda: latent_reach(Planted(1), BYTES, TEXT, draws=0), "draws must be at least 1"),
        (lambda: describe_bits(Planted(1), BYTES, ""), "at least two tokens"),
        (lambda: describe_bits(Planted(1), BYTES, "a"), "at least two tokens"),
        (lambda: token_gains(Planted(1), BYTES, ["two", "texts"]), "one string"),
        (lambda: diversity_and_quality(Planted(1), BYTES, TEXT, samples=1), "2 samples"),
    ],
)
def test_a_mistake_is_explained(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_a_token_that_is_half_a_character_is_shown_by_its_name():
    tokenizer = byte_tokenizer()
    bits = describe_bits(tiny_model(vocab_size=257), tokenizer, "é海" * 4)
    shown = {token for bit in bits for token, _ in bit.on_tokens + bit.off_tokens}
    assert shown and shown <= {tokenizer.id_to_token(byte) for byte in "é海".encode()}
