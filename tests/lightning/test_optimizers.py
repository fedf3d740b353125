import pytest
import torch

from freetf.config.schema import ModuleOptions, OptimizerConfig
from freetf.lightning import optimizers as muon
from freetf.lightning.optimizers import build_optimizer, lr_factor, select_trainable
from tests.tiny import tiny_model


def groups_by_name(model, **settings):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names[parameter]: group | {"kind": "Muon" if group["muon"] else "AdamW"}
        for group in build_optimizer(dict(model.named_parameters()), OptimizerConfig(**settings)).param_groups
        for parameter in group["params"]
    }


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_norms_biases_and_tables_do_not_decay(name):
    model = tiny_model(embedding_rank=8, qkv_bias=True)
    groups = groups_by_name(model, name=name)
    assert groups.keys() == dict(model.named_parameters()).keys()
    for key, group in groups.items():
        exempt = any(word in key for word in ("norm", "bias", "focus", "embedding", "table", "encoder.query"))
        assert group["weight_decay"] == (0 if exempt else 0.1), key
        hidden = name == "muon" and "block" in key and not exempt
        assert group["kind"] == ("Muon" if hidden else "AdamW"), key


def test_the_latent_has_its_own_rate_and_frozen_weights_have_none():
    model = tiny_model(n_layers=4)
    select_trainable(model, ModuleOptions(freeze_first_half=True), seed=0)
    rates = {name: group["lr"] for name, group in groups_by_name(model, lr=1.0, latent_lr=2.0).items()}
    assert not any(name.startswith(("embedding", "blocks.0", "blocks.1")) for name in rates)
    assert rates["table.weight"] == rates["blocks.2.attention.key_focus"] == rates["encoder.query"] == 2
    assert rates["blocks.2.attention.out.weight"] == rates["head.weight"] == 1
    groups = groups_by_name(tiny_model(latent_init="gated"), latent_lr=2.0, table_lr=3.0)
    assert [groups[name]["lr"] for name in ("encoder.query", "table.weight", "table.gate")] == [2, 3, 3]


def test_a_factorised_embeddings_projection_follows_the_tables_rate():
    groups = groups_by_name(tiny_model(embedding_rank=8), lr=2.0, projection_lr_scale=0.25)
    assert {name: group["lr"] for name, group in groups.items() if group["lr"] != 2} == {
        "embedding.B.weight": 0.5
    }


def test_schedules():
    def curve(**settings):
        return [lr_factor(OptimizerConfig(final_lr=0, **settings), step, 10) for step in range(1, 11)]

    cosine = curve(schedule="cosine", warmup=0.2)
    assert [cosine[step] for step in (0, 1, 5, 9)] == pytest.approx([0.5, 1, 0.5, 0])
    assert curve(schedule="constant", warmup=0.2, decay=0.4) == [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]
    assert curve(schedule="constant", warmup=0, decay=0) == [1] * 10
    assert curve(schedule="cosine", warmup=1)[-1] == 1


@pytest.mark.parametrize("shape", [(24, 24), (16, 80), (80, 16)])
def test_orthogonalising_applies_the_polynomial_to_the_singular_values(shape):
    matrices = torch.randn(3, *shape) * torch.logspace(0, -3, shape[1])
    u, s, vh = torch.linalg.svd(matrices.double(), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(
        muon.orthogonalise(matrices).double(), u * s.unsqueeze(1) @ vh, atol=2e-3, rtol=0
    )


def test_muon_steps_as_torchs_does(monkeypatch):
    monkeypatch.setattr(muon, "STACK_ELEMENTS", 2 * 16 * 48)
    start = [torch.randn(shape) for shape in [(16, 48)] * 3 + [(48, 16), (16, 16)]]
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in start] for _ in range(2))
    optimizers = (
        muon.MuonWithAdamW(torch.optim.AdamW([{"params": ours, "muon": True}], 0.1, weight_decay=0.1), 0.95),
        torch.optim.Muon(theirs, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    for a, b, x in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.05 * (b - x).norm()  # torch's works in bf16
