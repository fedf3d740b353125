"""Spans, the learned prior, the KL floor and the two depths, against enumeration and for causality."""

import itertools
import math
from pathlib import Path

import pytest
import torch

from freetf import FreeTransformer, FreeTransformerConfig, load
from freetf.errors import UserError
from freetf.model.cache import KVCache
from freetf.model.latent import code_distribution
from freetf.model.positions import find_spans
from tests.designs import DESIGNS, designed_model, span_starts

each_design = pytest.mark.parametrize("design", DESIGNS, ids=str)


def test_spans_start_again_in_each_document_and_skip_padding():
    mask = torch.tensor([[0, 1, 1, 1, 1, 1, 0, 1, 1, 0]]).bool()
    documents = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 1, 1, 1]])
    for length, starts, sizes in [
        (2, [1, 1, 3, 4, 4, 7, 7], [2, 2, 1, 2, 2, 2, 2]),
        (0, [1, 1, 1, 4, 4, 4, 4], [3, 3, 3, 4, 4, 4, 4]),
    ]:
        spans = find_spans(length, mask.cumsum(1) - 1, mask, documents)
        assert spans.starts[mask].tolist() == starts and spans.sizes[mask].tolist() == sizes


@each_design
def test_a_span_has_one_code_and_pays_its_kl_once(design):
    model, tokens = designed_model(**design), torch.randint(3, (4, 7))
    out, starts = model(tokens), span_starts(model, 7)
    assert torch.equal(out.codes, out.codes[:, starts])
    firsts = sorted(set(starts))
    q = code_distribution(out.bit_logits[:, firsts])
    p = code_distribution(out.distributions.without_encoder().posterior[:, firsts])
    torch.testing.assert_close(out.kl.sum(1), (q * (q / p).log()).sum((1, 2)))


@each_design
def test_the_prior_and_the_decoder_never_see_a_later_token(design):
    model, tokens, noise = designed_model(**design), torch.randint(3, (16, 7)), torch.rand(16, 7, 2)
    out = model(tokens, noise=noise, draw_from="prior")
    assert out.kl.abs().max() < 1e-6
    for cut in range(1, 7):
        changed = torch.cat([tokens[:, :cut], (tokens[:, cut:] + 1) % 3], 1)
        other = model(changed, noise=noise, draw_from="prior")
        assert torch.equal(other.codes[:, :cut], out.codes[:, :cut])
        torch.testing.assert_close(other.logits[:, :cut], out.logits[:, :cut])


@each_design
def test_a_cache_changes_nothing_wherever_it_cuts_a_span(design):
    model, tokens, noise = designed_model(**design), torch.randint(3, (8, 7)), torch.rand(16, 7, 2)
    whole = model(tokens, noise=noise, draw_from="prior", draws=2)
    for static, cuts in itertools.product((False, True), ([1, 2, 3, 4, 5, 6], [1, 5], [3])):
        cache = KVCache(7, static)
        pieces = zip(tokens.tensor_split(cuts, 1), noise.tensor_split(cuts, 1), strict=True)
        parts = [model(ids, noise=own, draw_from="prior", draws=2, cache=cache) for ids, own in pieces]
        assert torch.equal(torch.cat([part.codes for part in parts], 1), whole.codes)
        torch.testing.assert_close(torch.cat([part.logits for part in parts], 1), whole.logits)


@each_design
def test_padding_and_packed_documents_change_nothing(design):
    model, tokens, noise = designed_model(**design), torch.randint(3, (4, 9)), torch.rand(4, 9, 2)
    mask = torch.tensor([0, 1, 1, 1, 1, 1, 1, 1, 0]).bool().expand(4, -1)
    documents = torch.tensor([0, 0, 0, 0, 0, 0, 1, 1, 1]).expand(4, -1)
    packed = model(tokens, noise=noise, mask=mask, documents=documents)
    for at in (slice(1, 6), slice(6, 8)):
        alone = model(tokens[:, at], noise=noise[:, at])
        torch.testing.assert_close(packed.logits[:, at], alone.logits)
        torch.testing.assert_close(packed.kl[:, at], alone.kl)


@each_design
def test_only_a_span_that_reaches_past_the_prompt_draws_from_the_prior(design):
    model = designed_model(**design)
    for length in range(1, 7):
        tokens, starts = torch.randint(3, (2, length)), span_starts(model, length + 1)
        encoder, prior, prompt = (
            model(tokens, draw_from=s).bit_logits for s in ("encoder", "prior", "prompt")
        )
        for t in range(length):
            assert torch.equal(prompt[:, t], (prior if starts[t] == starts[length] else encoder)[:, t])


@each_design
def test_every_parameter_gets_a_gradient_and_its_first_value_again(design):
    model, ids = designed_model(**design), torch.randint(3, (8, 7))
    model(ids[:, :-1], ids[:, 1:]).loss.backward()
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == []
    twin = FreeTransformer(model.config).double()
    for each in (model, twin):
        each.initialise(3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("span", [1, 3])
@pytest.mark.parametrize("floor", [0, 0.25, 1])
def test_the_floor_weighs_the_kl_below_the_budget(floor, span):
    model, ids = designed_model(kl_floor=floor, latent_span=span), torch.randint(3, (8, 7))
    budget = float(model(ids[:, :-1]).kl.mean().detach())
    out = model(ids[:, :-1], ids[:, 1:], free_bits=budget / math.log(2))
    assert (out.kl > budget).any() and (out.kl < budget).any()
    cost = floor * out.kl.clamp(max=budget) + (out.kl - budget).clamp(min=0)
    torch.testing.assert_close(out.loss, (out.ce + cost).mean())


def test_a_span_gets_free_bits_only_for_its_budgeted_positions():
    model, ids = designed_model(latent_span=3), torch.randint(3, (8, 7))
    budgeted = torch.tensor([0, 0, 0, 0, 1, 1]).bool().expand(8, -1)
    question, answer = model(ids[:, :-1]).kl.detach().view(8, 2, 3).sum(2).T
    budget = float(answer.mean())
    out = model(ids[:, :-1], ids[:, 1:], free_bits=budget / 2 / math.log(2), budgeted=budgeted)
    torch.testing.assert_close(
        out.loss, (out.ce.sum(1) + question + (answer - budget).clamp(min=0)).mean() / 6
    )


def test_the_prior_follows_the_encoder_even_below_the_budget():
    model, ids = designed_model(latent_prior="learned", latent_span=2, free_bits=99), torch.randint(3, (8, 7))
    out = model(ids[:, :-1], ids[:, 1:])
    torch.testing.assert_close(out.loss, out.ce.mean())
    found, wanted = (
        torch.autograd.grad(x, model.prior.weight, retain_graph=True) for x in (out.loss, out.kl.mean())
    )
    torch.testing.assert_close(found, wanted)


def test_the_latent_enters_at_the_block_that_is_named():
    model, tokens, seen = designed_model(n_layers=4, latent_layer=3), torch.randint(3, (1, 4)), []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda block, inputs: seen.append(inputs[2] is not None))
    model(tokens)
    assert seen == [False, False, False, True]


@pytest.mark.parametrize(
    "wrong",
    [
        {"latent_span": -1},
        {"latent_prior": "x"},
        {"latent_layer": 6},
        {"encoder_layers": 0},
        {"kl_floor": 1.5},
    ],
    ids=str,
)
def test_an_impossible_design_is_refused_by_name(wrong):
    with pytest.raises(UserError, match=next(iter(wrong))):
        FreeTransformerConfig(**wrong)


@pytest.mark.parametrize("span", [0, 3])
def test_a_delay_keeps_the_latent_from_a_spans_first_positions(span):
    model, tokens = designed_model(latent_span=span), torch.randint(3, (1, 6))
    one, other = (torch.full((1, 6), code) for code in (1, 2))
    other[:, :span] = 1  # where there are two spans, only the second differs
    first, second = (model(tokens, codes=codes, delay=2).logits[0] for codes in (one, other))
    assert (first != second).any(1).tolist() == [t >= span + 2 for t in range(6)]


def test_a_stored_model_of_another_design_gives_what_it_did():
    """It has spans of 3, a learned prior, and both depths changed. Never regenerate it."""
    model, _ = load(Path(__file__).parents[1] / "fixtures/planning_model_v3")
    out = model(torch.tensor([[1, 2, 3, 4, 5]]), noise=torch.full((1, 5, 2), 0.5))
    assert out.codes.tolist() == [[0, 0, 0, 3, 3]] and out.kl.sum().item() == pytest.approx(1.98848, abs=1e-4)
    assert out.logits[0, -1, :3].tolist() == pytest.approx([0.779573, -0.163213, 0.328714], abs=1e-5)
