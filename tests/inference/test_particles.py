"""The particle filter against exact values, and against whole passes over its particles' latents."""

import itertools
import math
from pathlib import Path

import pytest
import torch

from freetf import Block, FreeTransformer, load
from freetf.data.synthetic import LENGTH, SyntheticCorpus
from freetf.errors import UserError
from freetf.inference import particles
from freetf.inference.likelihood import WindowScorer
from freetf.inference.particles import Particles, particle_filter
from freetf.inference.probes import task_entropy
from freetf.model.cache import KVCache
from tests.tiny import tiny_model

SMALL = {"vocab_size": 6, "d_model": 8, "n_heads": 2, "n_kv_heads": 1, "d_ff": 8, "latent_bits": 2}
IDS = torch.tensor([[1, 4, 2, 2, 5, 0]])
TOKENS, TARGETS = IDS[:, :-1], IDS[:, 1:]
ROWS = {
    "plain": {},
    "a prompt and an unscored end": {"targets": torch.tensor([[-100, 2, -100, 5, -100]])},
    "padding": {"mask": torch.tensor([[False, True, True, True, False]])},
    "documents": {"documents": torch.tensor([[0, 0, 1, 1, 1]])},
    "all three": {
        "targets": torch.tensor([[4, -100, -100, 5, 0]]),
        "mask": torch.tensor([[True, True, True, True, False]]),
        "documents": torch.tensor([[3, 3, 4, 4, 4]]),
    },
}


def repeated(row, count):
    return {name: value.expand(count, -1) for name, value in row.items()}


@torch.no_grad()
def enumerable(**overrides):
    """Its latents decide much, now and later, and its encoder is a poor proposal."""
    model = tiny_model(**SMALL | overrides)
    for name, parameter in model.named_parameters():
        if name.startswith(("table.", "head.")) or name.endswith(("key_value.weight", "out.weight")):
            parameter *= 4
    return model


@torch.no_grad()
def exact(model, row):
    """-log p(targets), summed over all 4^5 latent sequences."""
    codes = torch.tensor(list(itertools.product(range(4), repeat=5)))
    ce = model(**repeated(row, len(codes)), codes=codes).ce.sum(1)
    return math.log(len(codes)) - (-ce).logsumexp(0).item()


@pytest.mark.parametrize("proposal", ["posterior", "prior"])
@pytest.mark.parametrize("case", ROWS)
def test_the_probability_is_unbiased_and_converges_to_the_exact_one(case, proposal):
    model, row = enumerable(), {"tokens": TOKENS, "targets": TARGETS} | ROWS[case]
    truth = exact(model, row)

    def excess(count, repeats):
        return (
            particle_filter(model, **repeated(row, repeats), particles=count, proposal=proposal).sum(1)
            - truth
        )

    few, many = excess(4, 3000), excess(1024, 8)
    ratios = (-few).exp()
    error = ratios.std() / math.sqrt(len(ratios))
    assert abs(ratios.mean() - 1) < 3 * error < 0.1
    assert few.mean() > 3 * few.std() / math.sqrt(len(few))  # its logarithm is a bound
    assert abs(many.mean()) < 0.04 and many.std() < few.std() / 6


def test_qk_norm_and_blocks_without_rope_are_honoured():
    model, row = enumerable(qk_norm=True, nope_layers=[2]), {"tokens": TOKENS, "targets": TARGETS}
    found = particle_filter(model, **repeated(row, 8), particles=1024).sum(1).mean()
    assert found == pytest.approx(exact(model, row), abs=0.04)


class Scaled(Block):
    def forward(self, x, context, source=None):
        return super().forward(x, context, source) * 0.5 + 1


def test_a_users_blocks_and_a_residual_latent_are_honoured(monkeypatch):
    row = {"tokens": TOKENS, "targets": TARGETS}
    stock = enumerable(latent_residual=True)
    monkeypatch.setattr(FreeTransformer, "block_class", Scaled)
    model = enumerable(latent_residual=True)
    model.load_state_dict(stock.state_dict())
    assert abs(exact(model, row) - exact(stock, row)) > 0.5
    found = particle_filter(model, **repeated(row, 8), particles=1024).sum(1).mean()
    assert found == pytest.approx(exact(model, row), abs=0.04)


class Colder(FreeTransformer):
    def forward(self, tokens, targets=None, **options):
        out = super().forward(tokens, targets, **options)
        out.ce = None if targets is None else 2 * out.ce
        return out


def test_a_users_forward_is_honoured():
    model, row = enumerable(), {"tokens": TOKENS, "targets": TARGETS} | ROWS["all three"]
    model.__class__ = Colder
    found = particle_filter(model, **repeated(row, 8), particles=1024).sum(1).mean()
    assert found == pytest.approx(exact(model, row), abs=0.1)


@torch.no_grad()
def test_after_any_resampling_each_cache_is_that_of_its_particles_ancestors():
    rows, count, length, resampled = 3, 8, 20, 0
    cache, store = KVCache(length), torch.zeros(rows * count, 2, length, 3)
    swarm, history = Particles(cache, rows, count, store.device), torch.zeros(rows * count, 0)
    cache.layers = {0: (store, store.clone())}
    for t in range(length):
        newest = torch.arange(rows * count) + 100.0 * t
        store[:, :, t], cache.length = newest.view(-1, 1, 1) + torch.tensor([[0], [0.5]]), t + 1
        history = torch.cat((history, newest.unsqueeze(1)), 1)
        swarm.weigh(torch.randn(rows, count))
        weights = swarm.log_weights.exp()
        swarm.resample(torch.rand(rows))
        parents = store[:, 0, t, 0].long() - 100 * t
        history = history[parents]
        assert torch.equal(store[:, :, : t + 1, 2], torch.stack((history, history + 0.5), 1))
        children = parents.bincount(minlength=rows * count).view(rows, count)
        due = 1 / weights.square().sum(1) < count / 2
        assert ((children - count * weights)[due].abs() < 1).all() and (children[~due] == 1).all()
        resampled += int(due.sum())
    assert 10 < resampled < rows * length


def test_with_the_prior_each_cost_comes_from_a_causal_distribution():
    model, tokens = enumerable(), TOKENS.expand(6, -1)
    targets = torch.cat((TARGETS[:, :-1].expand(6, -1), torch.arange(6).unsqueeze(1)), 1)
    with model.encoder.register_forward_hook(lambda *_: pytest.fail("the encoder ran")):
        costs = particle_filter(model, tokens, targets, 8, proposal="prior", indices=[5] * 6)
        start = particle_filter(model, TOKENS[:, :3], TARGETS[:, :3], 8, proposal="prior", indices=[5])
    assert (-costs[:, -1]).exp().sum() == pytest.approx(1)
    torch.testing.assert_close(costs[:, :3], start.expand(6, -1))


def test_it_repeats_in_any_chunks_and_the_first_half_runs_once(monkeypatch):
    model, ids, seen = tiny_model(), torch.randint(40, (5, 9)), []
    tokens, targets = ids[:, :-1], ids[:, 1:]
    for part in (model.blocks[0], model.encoder, model.blocks[2]):
        part.register_forward_hook(lambda _, inputs, out: seen.append(out.shape[:2]))
    whole = particle_filter(model, tokens, targets, 4)
    assert seen == [(5, 8), (5, 8)] + [(20, 1)] * 8
    assert torch.equal(particle_filter(model, tokens, targets, 4), whole)
    assert not torch.equal(particle_filter(model, tokens, targets, 4, seed=1), whole)
    torch.testing.assert_close(particle_filter(model, tokens[3:], targets[3:], 4, indices=[3, 4]), whole[3:])
    monkeypatch.setattr(particles, "CPU_CACHE_BYTES", 2 * (2 * 2 * 16 * 8 * 4 * 8))  # two rows' particles
    seen.clear()
    torch.testing.assert_close(particle_filter(model, tokens, targets, 4), whole)
    assert max(rows for rows, _ in seen) == 8


def test_bf16_agrees_with_the_exact_value():
    model, row = enumerable().float(), {"tokens": TOKENS, "targets": TARGETS} | ROWS["documents"]
    with torch.autocast("cpu", torch.bfloat16):
        found = particle_filter(model, **repeated(row, 4), particles=512).sum(1).mean()
    assert found == pytest.approx(exact(model, row), abs=0.15)


@torch.no_grad()
def test_for_a_baseline_it_is_nll():
    corpus, model = SyntheticCorpus(), tiny_model(latent_bits=0)
    metrics = WindowScorer(model, particles=4).metrics(corpus.validation(256), corpus.weights)
    assert (metrics["pf_nll"], metrics["pf_bits_per_byte"]) == (metrics["nll"], metrics["bits_per_byte"])
    assert metrics["stderr"]["pf_bits_per_byte"] == metrics["stderr"]["bits_per_byte"]
    assert torch.equal(particle_filter(model, TOKENS, TARGETS), model(TOKENS, TARGETS).ce)


def test_it_never_beats_the_synthetic_tasks_entropy_though_the_latent_leaks():
    """The model is a small experiment=synthetic, after 400 steps of 8 rows at a rate of 0.02."""
    corpus, (model, _) = SyntheticCorpus(), load(Path(__file__).parents[1] / "fixtures/synthetic_model")
    metrics = WindowScorer(model, 64, particles=16).metrics(corpus.validation(64 * LENGTH), corpus.weights)
    entropy, errors = task_entropy() / LENGTH, metrics["stderr"]
    assert metrics["ce"] < entropy - 3 * errors["ce"]
    assert entropy - 3 * errors["pf_nll"] < metrics["pf_nll"] < metrics["nll"] - 3 * errors["nll"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"particles": 0}, "particles must be"),
        ({"proposal": "encoder"}, "posterior or prior"),
        ({"indices": [1, 2]}, "one for each"),
        ({"targets": IDS}, "the tokens' shape"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        particle_filter(enumerable(), **{"tokens": TOKENS, "targets": TARGETS} | arguments)
