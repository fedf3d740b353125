import math

import pytest
import torch
import torch.nn.functional as F

from freetf.model import kernels, losses
from freetf.model.cache import KVCache
from tests.tiny import gradients, tiny_model


@pytest.mark.parametrize("scope", ["token", "sequence"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_loss_and_its_gradient_follow_the_definition(scope, tied, monkeypatch):
    monkeypatch.setattr(losses, "chunk_tokens", lambda *_: 7)
    model = tiny_model(free_bits_scope=scope, tie_embeddings=tied)
    tokens, targets = torch.randint(40, (2, 4, 10))
    mask, documents = torch.ones(4, 10, dtype=torch.bool), torch.zeros(4, 10).long()
    targets[0, :6] = -100  # a prompt
    mask[1, 7:] = False
    targets[2] = -100  # nothing to leak
    documents[3, 4:], targets[3, :4] = 1, -100
    paying = [(0, slice(0, 10)), (1, slice(0, 7)), (3, slice(4, 10))]
    inputs = {"mask": mask, "documents": documents, "noise": torch.rand(4, 10, 6)}

    out = model(tokens, **inputs)
    parts = [out.kl[row, span] for row, span in paying]
    kappa = sum(sorted(part.mean().item() for part in parts)[:2]) / 2  # some are over, and some under
    hinge = sum(
        ((part if scope == "token" else part.mean().expand_as(part)) - kappa).relu().sum() for part in parts
    )
    ce = F.cross_entropy(out.logits.mT, targets.masked_fill(~mask, -100), reduction="none")
    expected = (ce.sum() + hinge) / (4 + 7 + 6)

    found = model(tokens, targets, **inputs, free_bits=kappa / math.log(2))
    assert hinge > 0
    torch.testing.assert_close((found.loss, found.ce), (expected, ce))
    torch.testing.assert_close(gradients(model, 3 * found.loss), gradients(model, 3 * expected))


def test_a_batch_without_targets_has_zero_loss_and_gradient():
    model, tokens = tiny_model(free_bits=0), torch.randint(40, (2, 5))
    loss = model(tokens, targets=torch.full_like(tokens, -100)).loss
    assert loss == 0 and not any(gradient.any() for gradient in gradients(model, loss).values())


def test_hand_written_kernels_equal_the_plain_formulas(monkeypatch):
    model, tokens, noise = tiny_model(), torch.randint(40, (2, 9)), torch.rand(2, 9, 6)

    def run():
        loss = model(tokens, targets=tokens, noise=noise).loss
        return loss, gradients(model, loss)

    monkeypatch.setattr(kernels, "TILE_ROWS", 4)
    fast = run()
    monkeypatch.setattr(kernels, "by_hand", lambda x: False)
    torch.testing.assert_close(fast, run(), atol=1e-12, rtol=0)


def test_a_retained_graph_gives_the_same_gradient_again():
    model, tokens = tiny_model(), torch.randint(40, (2, 9))
    loss, parameters = model(tokens, targets=tokens).loss, list(model.parameters())
    first = torch.autograd.grad(loss, parameters, retain_graph=True)
    torch.testing.assert_close(first, torch.autograd.grad(loss, parameters), atol=0, rtol=0)


@pytest.mark.parametrize(("rows", "draws"), [(1, 1), (3, 1), (3, 4), (40, 1)])
def test_decoding_kernels_equal_the_plain_formulas(monkeypatch, rows, draws):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    model = tiny_model(vocab_size=41, qkv_bias=True, mlp_bias=True, rope_scaling=scaling)
    tokens, codes = torch.randint(40, (rows, 7)), torch.randint(64, (rows * draws, 7))
    mask = torch.arange(4) >= torch.arange(rows).unsqueeze(1) % 3

    @torch.no_grad()
    def run():
        cache = KVCache(7)
        logits = [model(tokens[:, :4], codes=codes[:, :4], mask=mask, cache=cache, draws=draws).logits]
        for i in range(4, 7):
            logits.append(model(tokens[:, [i]], codes=codes[:, [i]], cache=cache, draws=draws).logits)
        return logits

    fast = run()
    monkeypatch.setattr(kernels, "by_hand", lambda x: False)
    torch.testing.assert_close(fast, run(), atol=1e-12, rtol=0)
