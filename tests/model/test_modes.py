"""Modes: the exact likelihood, the choice of codes, and their running means."""

import pytest
import torch

from freetf import FreeTransformer, FreeTransformerConfig
from freetf.errors import UserError
from freetf.inference.batches import openings
from freetf.model.cache import KVCache
from freetf.model.modes import EVEN_STEPS, SHARE_FLOOR, Trial
from tests.tiny import SIZES, gradients, tiny_model

EXACT = {"latent_posterior": "exact", "latent_bits": 2}


@pytest.fixture
def model():
    model = tiny_model(**EXACT)
    model.modes.scale.fill_(1.0)
    model.modes.shares.copy_(torch.tensor([1, 2, 4, 9]) / 16)
    return model


@pytest.fixture
def batch():
    tokens, targets = torch.randint(40, (2, 2, 12))
    documents = torch.tensor([[0] * 5 + [1] * 7, [0] * 12])
    targets[:, :2] = -100
    mask = torch.arange(12) < torch.tensor([[12], [9]])
    return {"tokens": tokens, "targets": targets, "documents": documents, "mask": mask}


def test_nll_is_the_mixture_of_each_example_alone(model, batch):
    out = model(**batch)
    for row, start, end in ((0, 0, 5), (0, 5, 12), (1, 0, 9)):
        tokens, targets = (batch[name][row, start:end] for name in ("tokens", "targets"))
        logits = [model(tokens[None], codes=torch.full_like(tokens[None], k)).logits[0] for k in range(4)]
        ce = torch.stack([torch.nn.functional.cross_entropy(x, targets, reduction="sum") for x in logits])
        joint = model.modes.shares.log() - ce
        torch.testing.assert_close((out.ce + out.kl)[row, start:end].sum(), -joint.logsumexp(0))
        torch.testing.assert_close(out.code_probs[row, start], joint.softmax(0))
        assert len(out.codes[row, start:end].unique()) == 1


def test_only_the_chosen_codes_train(model, batch):
    out = model(**batch)
    wanted = gradients(model, model(**batch, codes=out.codes).loss)
    torch.testing.assert_close(gradients(model, out.loss), wanted)


def test_every_weight_has_a_gradient_under_autocast(batch):
    model = FreeTransformer(FreeTransformerConfig(**SIZES | EXACT))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch).loss
    assert all(gradient.any() for gradient in gradients(model, loss).values())


def test_a_code_is_a_constant_before_its_block(model, batch):
    plain = FreeTransformer(FreeTransformerConfig(**SIZES | {"latent_bits": 0})).double()
    plain.load_state_dict({name: x for name, x in model.state_dict().items() if "modes" not in name})
    vectors = model.modes.weight.detach()
    vector = vectors.mean(0) + 2 * (vectors[3] - vectors.mean(0))
    plain.blocks[1].register_forward_pre_hook(lambda block, args: (args[0] + vector, *args[1:]))
    tokens = batch["tokens"]
    out = model(tokens, codes=torch.full_like(tokens, 3), strength=2.0)
    torch.testing.assert_close(out.logits, plain(tokens).logits)


def test_a_drawn_code_follows_the_prior_and_lasts_through_the_cache(model):
    tokens, cache = torch.zeros(2000, 2, dtype=torch.long), KVCache(4)
    with torch.no_grad():
        codes = torch.cat([model(tokens, cache=cache).codes for _ in range(2)], 1)
    assert (codes == codes[:, :1]).all()
    torch.testing.assert_close(codes[:, 0].bincount() / 2000, model.modes.shares.float(), atol=0.03, rtol=0)


def choices(modes, nll):
    """The codes that training gives to steps of examples (steps, examples, K) of one token."""
    chosen = []
    for step in nll:
        trial = Trial.of(step.unsqueeze(1), torch.ones(len(step), 1, dtype=torch.bool), None)
        chosen.append(modes.choose(trial))
        modes.update(modes.sums(trial, chosen[-1], torch.ones(len(step), 1, 4)))
    return torch.stack(chosen)[..., 0]


def test_uneven_kinds_keep_their_shares_though_one_code_is_better_everywhere():
    modes = tiny_model(**EXACT | {"latent_bits": 1}).modes
    kinds = (torch.rand(300, 8) < 0.2).long()
    nll = torch.tensor([0.0, 5.0]) - torch.nn.functional.one_hot(kinds) + 0.2 * torch.randn(300, 8, 2)
    assert (choices(modes, nll) == kinds)[100:].float().mean() > 0.98
    assert modes.shares[1].item() == pytest.approx(0.2, abs=0.05)


def test_the_first_steps_take_examples_from_a_code_that_holds_two_kinds(model):
    nll = -torch.tensor([[1.0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1]]).repeat(EVEN_STEPS, 4, 1)
    chosen = choices(model.modes, nll + 0.2 * torch.randn_like(nll))
    assert (chosen[-16:] == 0).float().mean() < 0.35


def test_examples_of_one_kind_are_shared_evenly(model):
    shares = choices(model.modes, torch.randn(300, 8, 4))[100:].flatten().bincount() / 1600
    assert shares.min() > 0.2


def test_a_code_that_is_better_everywhere_holds_no_information(model):
    nll = torch.tensor([0.0, 20, 20, 20]) + torch.randn(200, 8, 4)
    choices(model.modes, nll)
    trial = Trial.of(nll[0].unsqueeze(1), torch.ones(8, 1, dtype=torch.bool), None)
    assert model.modes.information(model.modes.sums(trial, model.modes.choose(trial), nll[0, :, None])) < 0.01


def test_a_token_counts_in_the_choice_by_its_place_in_its_own_example():
    scored = torch.tensor([[0, 1, 1, 0, 1, 0, 1, 1, 0]]).bool()
    segments = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, -1]])
    trial = Trial.of(6.0 * scored.unsqueeze(2).expand(-1, -1, 2), scored, segments)
    assert trial.opening[0, :8, 0].tolist() == [6 + 3] * 3 + [6 + 3 + 2] * 5


def test_a_code_that_is_never_best_does_not_die(model):
    nll = -torch.nn.functional.one_hot(torch.randint(3, (300, 8)), 4) + 0.01 * torch.randn(300, 8, 4)
    nll[..., 3] = 5 + nll[..., 0] / 2
    assert (choices(model.modes, nll) == 3)[100:].float().mean() > 0.9 * SHARE_FLOOR / 4


def test_openings_are_each_examples_prompt_and_first_targets(model, batch):
    short = openings(batch | {"noise": batch["tokens"].unsqueeze(2)}, 2)
    assert short["tokens"].shape == (2, 6)
    assert torch.equal(short["noise"][..., 0], short["tokens"])
    wanted = model(**batch).code_ce[[0, 0, 0, 0, 1, 1], [2, 3, 5, 6, 2, 3]]
    torch.testing.assert_close(model(**short).code_ce[short["targets"] != -100], wanted)


def test_lengths_are_those_of_whole_examples(model, batch):
    out = model(**batch)
    model.modes.update(out.code_sums, whole=False)
    assert not model.modes.lengths.any()
    model.modes.update(out.code_sums)
    codes, lengths = out.codes[[0, 0, 1], [0, 5, 0]], torch.tensor([3.0, 7, 7]).double()
    for code in codes:
        torch.testing.assert_close(model.modes.lengths[code], lengths[codes == code].mean())


def test_the_injection_block_may_be_a_share_of_the_depth():
    layers = [FreeTransformerConfig(n_layers=n, latent_layer=0.8).injection_layer for n in (1, 2, 16, 30)]
    assert layers == [0, 1, 12, 24]


@pytest.mark.parametrize("bits", [0, 2])
@pytest.mark.parametrize("share", [1.0, 2.5, -0.1])
def test_a_share_of_the_depth_is_never_taken_for_a_block(share, bits):
    with pytest.raises(UserError, match="share of the depth below 1"):
        FreeTransformerConfig(latent_layer=share, latent_bits=bits)
