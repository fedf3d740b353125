import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from freetf import BinaryMapper, FreeTransformerConfig
from freetf.model import latent
from freetf.model.latent import LatentTable, bit_kl
from freetf.model.rng import stream_key, uniform
from tests.tiny import tiny_model


def enumerated(logits):
    """Every code's probability, by the definition."""
    p, bits = torch.sigmoid(logits), logits.shape[-1]
    columns = [
        math.prod(p[..., h] if code >> h & 1 else 1 - p[..., h] for h in range(bits))
        for code in range(2**bits)
    ]
    return torch.stack(columns, -1)


@pytest.mark.parametrize("shape", [(2, 3, 7), (4, 7)])
def test_the_mapper_is_one_hot_with_the_distributions_gradient(shape):
    mapper, features = (
        BinaryMapper(5, 7).double(),
        torch.randn(shape, dtype=torch.float64, requires_grad=True),
    )
    one_hot, logits = mapper(features)
    assert one_hot.shape == (*shape[:-1], mapper.latent_dim) and logits.shape == (*shape[:-1], 5)
    assert set(one_hot.unique().tolist()) == {0, 1} and (one_hot.sum(-1) == 1).all()
    weights = torch.randn_like(one_hot)
    (found,) = torch.autograd.grad(one_hot, features, weights, retain_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad(enumerated(logits), features, weights)[0])


def test_the_mapper_draws_from_its_distribution_or_thresholds():
    mapper, features = BinaryMapper(3, 4), torch.randn(1, 4).expand(20_000, 4)
    one_hot, logits = mapper(features)
    torch.testing.assert_close(one_hot.mean(0), enumerated(logits[0]), atol=0.015, rtol=0)
    one_hot, logits = mapper(torch.randn(50, 4), deterministic=True)
    assert torch.equal(one_hot @ mapper.bit_patterns, (logits > 0).float())
    assert mapper.bit_patterns[6].tolist() == [0, 1, 1]
    assert set(mapper.state_dict()) == {"logit_projection.weight", "logit_projection.bias"}


@pytest.mark.parametrize("sizes", [(0, 4), (-1, 4), (4, 0)])
def test_the_mapper_refuses_sizes_that_are_not_positive(sizes):
    with pytest.raises(ValueError, match="positive"):
        BinaryMapper(*sizes)


@pytest.mark.parametrize("tile", [(512, 2048), (4, 8)])
@pytest.mark.parametrize(("bits", "groups"), [(1, 1), (5, 1), (8, 1), (6, 2), (9, 3), (4, 4), (16, 1)])
def test_the_chunked_gradient_equals_the_dense_one(bits, groups, tile, monkeypatch):
    monkeypatch.setattr(latent, "CPU_TILE", tile)
    mappers = [BinaryMapper(bits // groups, 6).double() for _ in range(groups)]
    table = LatentTable(
        FreeTransformerConfig(d_model=5, head_dim=2, latent_bits=bits, latent_groups=groups)
    ).double()
    torch.nn.init.normal_(table.weight)
    features = (3 * torch.randn(2, 7, 6, dtype=torch.float64)).requires_grad_()
    one_hots, logits = zip(*(mapper(features) for mapper in mappers), strict=True)
    dense = torch.cat(one_hots, -1) @ table.weight
    codes = sum(one_hot.argmax(-1) << (g * bits // groups) for g, one_hot in enumerate(one_hots))
    chunked = table(codes, torch.cat(logits, -1))
    torch.testing.assert_close(chunked, dense, atol=1e-13, rtol=0)
    upstream, leaves = torch.randn_like(dense), (features, table.weight)
    expected = torch.autograd.grad(dense, leaves, upstream, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(chunked, leaves, upstream), expected, atol=1e-12, rtol=0)


def test_the_kl_equals_a_sum_over_all_codes():
    out = tiny_model()(torch.randint(40, (2, 5)))
    q = enumerated(out.bit_logits)
    torch.testing.assert_close(out.kl, (q * (q * 2**6).log()).sum(-1))


def test_the_kl_of_certain_bits_is_finite():
    logits = torch.tensor([-1e4, 0, 1e4], requires_grad=True)
    kl = bit_kl(logits)
    assert kl.tolist() == pytest.approx([math.log(2), 0, math.log(2)], abs=1e-7)
    assert torch.autograd.grad(kl.sum(), logits)[0].tolist() == [0, 0, 0]


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_no_tensor_grows_as_tokens_times_codes_or_vocabulary():
    model, tokens = tiny_model(latent_bits=16, vocab_size=20_000).float(), torch.randint(40, (8, 128))
    with Largest() as largest:
        model(tokens, targets=tokens).loss.backward()
    assert model.table.weight.numel() <= largest.elements <= tokens.numel() * 20_000 / 8


def test_noise_is_uniform_and_depends_on_key_and_position_alone():
    keys = [stream_key(0, "train", index) for index in range(64)]
    noise = uniform(keys, 128, 16)
    assert torch.equal(uniform(keys[5:6], 10, 16, start=20), noise[5:6, 20:30])
    assert noise.min() > 0 and noise.max() < 1
    assert (noise.histc(8, 0, 1) / noise.numel() - 1 / 8).abs().max() < 0.004
    for axis in range(3):
        assert (
            torch.corrcoef(torch.stack([noise.flatten(), noise.roll(1, axis).flatten()]))[0, 1].abs() < 0.01
        )
