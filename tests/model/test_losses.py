import math

import pytest
import torch
import torch.nn.functional as F

from freetf.model.ops import cross_entropy
from freetf.model.precision import autocast
from tests.tiny import gradients, tiny_model


@pytest.mark.parametrize("scope", ["token", "sequence"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_loss_and_its_gradient_follow_the_definition(scope, tied, monkeypatch):
    monkeypatch.setattr(cross_entropy, "chunk_tokens", lambda *_: 7)
    model = tiny_model(free_bits_scope=scope, tie_embeddings=tied)
    tokens, targets = torch.randint(40, (2, 4, 10))
    mask, documents = torch.ones(4, 10, dtype=torch.bool), torch.zeros(4, 10).long()
    targets[0, :6] = -100  # a prompt, which gets no free bits
    mask[1, 7:] = False
    targets[2] = -100  # nothing to leak
    documents[3, 4:], targets[3, :4] = 1, -100
    paying = [(0, slice(6, 10)), (1, slice(0, 7)), (3, slice(4, 10))]
    inputs = {"mask": mask, "documents": documents, "noise": torch.rand(4, 10, 6)}

    out = model(tokens, **inputs)
    parts = [out.kl[row, span] for row, span in paying]
    kappa = sum(sorted(part.mean().item() for part in parts)[:2]) / 2  # some are over, and some under
    hinge = sum(
        ((part if scope == "token" else part.mean().expand_as(part)) - kappa).relu().sum() for part in parts
    )
    ce = F.cross_entropy(out.logits.mT, targets.masked_fill(~mask, -100), reduction="none")
    expected = (ce.sum() + out.kl[0, :6].sum() + hinge) / (4 + 7 + 6)

    found = model(tokens, targets, **inputs, free_bits=kappa / math.log(2))
    assert hinge > 0
    torch.testing.assert_close((found.loss, found.ce), (expected, ce))
    torch.testing.assert_close(gradients(model, 3 * found.loss), gradients(model, 3 * expected))


def test_a_batch_without_targets_has_zero_loss_and_gradient():
    model, tokens = tiny_model(free_bits=0), torch.randint(40, (2, 5))
    loss = model(tokens, targets=torch.full_like(tokens, -100)).loss
    assert loss == 0 and not any(gradient.any() for gradient in gradients(model, loss).values())


@pytest.mark.parametrize("ignored", [0, 3, 20])
def test_the_loss_in_bf16_has_float32s_value_and_gradient(ignored):
    features, weight = (torch.randn(n, 16).bfloat16().float().requires_grad_() for n in (20, 50))
    targets = torch.randint(50, (20,)).index_fill_(0, torch.arange(ignored), -100)

    def run(precision):
        with autocast(targets.device, precision):
            total, each = cross_entropy.linear_cross_entropy(features, weight, targets, False)
        return each, *torch.autograd.grad(total, [features, weight])

    torch.testing.assert_close(run("bf16"), run("fp32"), atol=0.1, rtol=0.02)


def test_a_nearly_certain_target_keeps_its_loss_and_gradient_in_bf16():
    logits = torch.tensor([[7.0, 0.0]], requires_grad=True)
    with autocast(logits.device, "bf16"):
        total, _ = cross_entropy.linear_cross_entropy(logits, torch.eye(2), torch.tensor([0]), False)
    total.backward()
    assert [total.item(), *logits.grad[0].tolist()] == pytest.approx([9.1e-4, -9.1e-4, 9.1e-4], rel=0.02)
