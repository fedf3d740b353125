"""The z-loss, each block's norms and the profiler."""

import json
import math

import pytest
import torch

import freetf
from freetf.errors import UserError
from freetf.model import ops
from tests.jobs import column, history, train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", ["fused", "compiled", "func"])
def test_the_z_loss_and_its_gradient_equal_the_formula(path, monkeypatch):
    monkeypatch.setattr(ops.cross_entropy, "chunk_tokens", lambda *_: 4)
    monkeypatch.setattr(ops.cross_entropy, "compiled", lambda f: torch.compile(f, backend="aot_eager"))
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(shape, generator=generator, requires_grad=True) for shape in ((2, 4, 6), (9, 6)))
    targets = torch.tensor([[1, -100, 8, 0], [-100, 3, 3, 5]])
    logits, scored = x @ w.T, targets >= 0
    ce = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none")
    expected = ce.sum() + 0.1 * logits.logsumexp(-1)[scored].square().sum()

    def ours(x, w):
        return ops.linear_cross_entropy(x, w, targets, path == "compiled", 0.1)

    if path == "func":
        gradients, (total, each) = torch.func.grad_and_value(ours, (0, 1), has_aux=True)(x, w)
    else:
        total, each = ours(x, w)
        gradients = torch.autograd.grad(total, (x, w))
    torch.testing.assert_close(
        (total, each, gradients), (expected, ce, torch.autograd.grad(expected, (x, w)))
    )


def test_the_z_loss_is_in_the_objective_alone(unbroken, job, run):
    train(*job, "train.z_loss=0.01", "train.stop_at=1")
    (ours,), plain = history(run), history(unbroken().run)[0]
    assert ours["train/ce"] == plain["train/ce"]
    assert ours["train/loss"] - plain["train/loss"] == pytest.approx(0.01 * plain["train/ce"] ** 2, rel=0.1)
    with pytest.raises(UserError, match=r"train\.z_loss \(0\.01, now 0\.0\)"):
        train(*job)


def test_norms_and_a_trace_change_nothing(unbroken, job, run):
    train(*job, "train.norms_every=4", "trainer.profiler=true", "train.stop_at=8")
    assert column(run, "train/loss") == column(unbroken().run, "train/loss")[:8]
    lines = [line for line in history(run) if "grad_norm/blocks.1" in line]
    assert [line["step"] for line in lines] == [4, 8]
    for line in lines:
        parts = [value for key, value in line.items() if key.startswith("grad_norm/")]
        assert math.hypot(*parts) == pytest.approx(line["train/grad_norm"], rel=1e-5)
    weights = torch.cat([p.flatten() for p in freetf.load(run)[0].blocks[1].parameters()])
    assert lines[-1]["weight_norm/blocks.1"] == pytest.approx(weights.norm().item(), rel=1e-5)

    (trace,) = (run / "profile").glob("*.json")
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert sum(name.endswith(".training_step") for name in names) == 3 and "aten::mm" in names
