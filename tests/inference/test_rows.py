import json

import pytest
import torch
import torch.nn.functional as F

import freetf
from freetf.data.corpus import prepare
from freetf.errors import UserError
from tests.tiny import gradients, tiny_model

WEIGHTS = torch.tensor([1.0, -2.0, 0.5, 3.0], dtype=torch.float64)  # of the rows, in the loss
# Each row's examples: their lengths, and how many of their first positions have no target.
LAYOUT = [[(9, 3)], [(5, 2)], [(4, 2), (5, 1)], [(6, 6)]]


def batch_and_examples():
    batch = {name: torch.zeros(4, 9, dtype=torch.long) for name in ("tokens", "mask", "documents")}
    batch["targets"], examples = torch.randint(40, (4, 9)), []  # the padding's targets must not count
    for row, parts in enumerate(LAYOUT):
        start = 0
        for number, (length, unscored) in enumerate(parts):
            at = row, slice(start, start := start + length)
            batch["tokens"][at], batch["mask"][at] = torch.randint(40, (length,)), 1
            batch["documents"][at], batch["targets"][at][:unscored] = number, -100
            examples.append((row, batch["tokens"][at][None], batch["targets"][at]))
    return batch, examples


def assert_same_values_and_gradients(model, found, expected):
    torch.testing.assert_close(found, expected)
    ours, theirs = (gradients(model, rows @ WEIGHTS) for rows in (found, expected))
    torch.testing.assert_close(ours, theirs)
    assert all(gradient.any() for gradient in ours.values())


@pytest.mark.parametrize("shares", [[1.0], [0.125, 0.5, 0.0625, 0.3125]], ids=["baseline", "modes"])
def test_a_row_has_the_exact_likelihood_and_its_gradient(shares):
    if modes := len(shares) > 1:
        model = tiny_model(latent_bits=2, latent_posterior="exact")
        model.modes.shares.copy_(torch.tensor(shares))
        model.modes.scale.fill_(3)
    else:
        model = tiny_model(latent_bits=0)
    batch, examples = batch_and_examples()
    expected = torch.zeros(4, dtype=torch.float64)
    for row, tokens, targets in examples:
        total = 0
        for code, share in enumerate(shares):
            logits = model(tokens, codes=torch.full_like(tokens, code) if modes else None).logits[0]
            total = total + share * logits.softmax(1)[targets >= 0, targets[targets >= 0]].prod()
        expected[row] += total.log()
    assert_same_values_and_gradients(model, freetf.log_likelihood(model, **batch), expected)
    alone = freetf.log_likelihood(model, batch["tokens"][:1], batch["targets"][:1])
    torch.testing.assert_close(alone, expected[:1])


def test_with_an_encoder_a_row_has_the_elbo_whatever_the_budget():
    model, (batch, _) = tiny_model(free_bits=3.0), batch_and_examples()
    batch["noise"] = torch.rand(4, 9, 6)
    expected = []
    for row in range(4):  # Without free bits, the training loss is the negative ELBO.
        alone = {name: x[row : row + 1] for name, x in batch.items()}
        count = ((alone["targets"] >= 0) & alone["mask"].bool()).sum()
        expected.append(-model(**alone, free_bits=0.0).loss * count)
    assert_same_values_and_gradients(model, freetf.log_likelihood(model, **batch), torch.stack(expected))


def test_the_elbo_is_that_of_all_the_latents_enumerated_and_lies_below_the_likelihood():
    model, tokens, targets = tiny_model(latent_bits=1), torch.tensor([[3, 4, 5]]), torch.tensor([-100, 5, 6])
    codes = torch.cartesian_prod(*[torch.arange(2)] * 3)
    tokens, targets = tokens.expand(8, 3), targets.expand(8, 3)
    log_p = -F.cross_entropy(model(tokens, codes=codes).logits.mT, targets, reduction="none").sum(1)
    on = model(tokens).bit_logits[..., 0].sigmoid()
    q = torch.where(codes == 1, on, 1 - on).prod(1)
    noise = torch.where(codes == 1, 1e-9, 1 - 1e-9).double().unsqueeze(2)  # which makes each draw those codes
    elbo = q @ freetf.log_likelihood(model, tokens, targets, noise=noise)
    torch.testing.assert_close(elbo, q @ (log_p - (8 * q).log()))
    assert elbo < log_p.exp().mean().log()


def test_unshifted_targets_are_refused():
    ids = torch.ones(2, 5, dtype=torch.long)
    with pytest.raises(UserError, match="must both be"):
        freetf.log_likelihood(tiny_model(), ids[:, :-1], ids)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def trained(tmp_path):
    """Gives the encoding of a model that was trained on one row, and that row's tensors in training."""

    def get(row):
        (tmp_path / "row.jsonl").write_text(json.dumps(row))
        data = freetf.DataConfig(source="files", path=str(tmp_path / "row.jsonl"), tokenizer="bytes")
        corpus = prepare(data, split="all")
        model = tiny_model(vocab_size=257, eos_id=corpus.eos_id, max_seq_len=80)
        model.config = corpus.apply_to_config(model.config)
        batch = corpus.validation()["files"].batch([0])
        length = int(batch["mask"].sum())

        def encode(prompt, reply):
            (found,) = freetf.encode_rows(model, corpus.tokenizer, [{"prompt": prompt, "completion": reply}])
            return {name: tensor.tolist() for name, tensor in found.items()}

        return encode, {name: batch[name][0, :length].tolist() for name in ("tokens", "targets", "mask")}

    return get


def test_a_pair_gets_the_ids_of_training(trained):
    encode, expected = trained({"prompt": "1+1=", "completion": "two"})
    assert encode("1+1=", "two") == expected

    asked, reply = [user("1+1=")], [assistant("two")]
    encode, expected = trained({"messages": asked + reply})
    for pair in [("1+1=", "two"), (asked, "two"), (asked, reply), (asked, asked + reply)]:
        assert encode(*pair) == expected
    later = encode([user("Hi"), assistant("Hello"), *asked], "two")["targets"]
    assert [target for target in later if target >= 0] == [one for one in expected["targets"] if one >= 0]

    for reply, words in [("two" * 30, "row 1: .* context holds 80"), ("", "no reply"), (None, "no reply")]:
        with pytest.raises(UserError, match=words):
            encode("1+1=", reply)


def test_a_rendered_pair_opens_as_it_did_in_a_mixture(tmp_path):
    row = {"prompt": "1+1=", "completion": "two"}
    (tmp_path / "pair.jsonl").write_text(json.dumps(row))
    (tmp_path / "text.txt").write_text("plain")
    sources = {
        "pair": {"path": str(tmp_path / "pair.jsonl"), "parse_markers": True},
        "text": {"path": str(tmp_path / "text.txt")},
    }
    corpus = prepare(freetf.DataConfig("mixture", sources=sources, tokenizer="bytes"), split="all")
    model = tiny_model(vocab_size=257, eos_id=corpus.eos_id)
    model.config = corpus.apply_to_config(model.config)
    (found,) = freetf.encode_rows(model, corpus.tokenizer, [row], parse_markers=True)
    batch = corpus.validation()["pair"].batch([0])
    assert found["tokens"].tolist() == batch["tokens"][batch["mask"]].tolist()
