import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from freetf.inference.likelihood import WindowScorer
from tests.tiny import tiny_model


class Rows:
    def __init__(self, ids):
        self.ids = ids

    def __len__(self):
        return len(self.ids)

    def batch(self, indices):
        ids = self.ids[list(indices)]
        return {
            "tokens": ids[:, :-1],
            "targets": ids[:, 1:],
            "n_bytes": torch.full((len(ids),), 3 * ids.shape[1] - 3),
        }


def score(model, ids, **options):
    return WindowScorer(model, **options).metrics({"a": Rows(ids)}, {"a": 1.0})


@torch.no_grad()
def test_on_an_enumerable_model_nll_bounds_the_truth_and_importance_weighting_approaches_it():
    model, ids = tiny_model(latent_bits=2), torch.randint(40, (1, 5))
    model.table.weight *= 4
    codes = torch.tensor(list(itertools.product(range(4), repeat=4)))
    tokens, targets = ids[:, :-1].expand(256, -1), ids[:, 1:].expand(256, -1)
    ce = F.cross_entropy(model(tokens, codes=codes).logits.mT, targets, reduction="none").sum(1)
    truth = (math.log(256) - (-ce).logsumexp(0)).item() / 4
    p = torch.sigmoid(model(tokens[:1]).bit_logits)
    q = torch.where(torch.stack([codes % 2, codes // 2], -1) == 1, p, 1 - p).prod(2).prod(1)
    expected_nll = (q * (ce + (256 * q).log())).sum().item() / 4
    assert expected_nll > truth + 0.05

    figures = score(model, ids.expand(600, -1), batch_size=600)
    assert figures["nll"] == pytest.approx(expected_nll, abs=3 * figures["stderr"]["nll"])
    assert figures["prior_ce"] == pytest.approx(ce.mean().item() / 4, abs=3 * figures["stderr"]["prior_ce"])
    gaps = [
        score(model, ids.expand(32, -1), batch_size=256, samples=k)["iw_nll"] - truth for k in (2, 16, 8192)
    ]
    assert gaps[0] > gaps[1] > abs(gaps[2]) and abs(gaps[2]) < 0.005


def test_figures_keep_their_definitions_at_any_batch_size():
    model, ids = tiny_model(), torch.randint(40, (7, 9))
    figures = score(model, ids, samples=5)
    for name, value in score(model, ids, batch_size=1, samples=5).items():
        assert value == pytest.approx(figures[name]), name
    assert figures["nll"] == pytest.approx(figures["ce"] + figures["kl_bits"] * math.log(2))
    assert figures["bits_per_byte"] == pytest.approx(figures["nll"] / 3 / math.log(2))
    assert figures["latent_gain"] == pytest.approx(figures["prior_ce"] - figures["ce"])
    assert sum(figures["kl_per_bit"]) == pytest.approx(figures["kl_bits"])
    assert figures["over_budget"] == pytest.approx((model(ids[:, :-1]).kl > math.log(2) / 2).float().mean())
    assert figures["scored_tokens"] == 56


@torch.no_grad()
def test_a_bit_that_always_leans_one_way_is_not_live():
    model = tiny_model()
    model.mapper.logit_projection.weight *= 5
    model.mapper.logit_projection.weight[2:] = 0
    model.mapper.logit_projection.bias[2:] = 3
    figures = score(model, torch.randint(40, (32, 9)))
    assert figures["live_bits"] == 2 and min(figures["kl_per_bit"][2:]) > 0.5


@torch.no_grad()
def test_an_empty_latent_gains_nothing_even_on_little_text():
    model = tiny_model()
    model.mapper.logit_projection.weight.zero_()
    model.mapper.logit_projection.bias.zero_()
    assert score(model, torch.randint(40, (2, 9)))["latent_gain"] == pytest.approx(0, abs=1e-6)


@torch.no_grad()
def test_the_baseline_is_exact():
    model, ids = tiny_model(latent_bits=0), torch.randint(40, (7, 9))
    figures = score(model, ids, samples=4)
    rows = F.cross_entropy(model(ids[:, :-1]).logits.mT, ids[:, 1:], reduction="none").mean(1)
    assert figures["nll"] == figures["ce"] == figures["iw_nll"] == pytest.approx(rows.mean())
    assert figures["kl_bits"] == figures["latent_gain"] == 0
    assert figures["stderr"]["nll"] == pytest.approx(rows.std() / math.sqrt(7))


def test_a_mixture_counts_sources_by_weight():
    model, sources = (
        tiny_model(),
        {"a": Rows(torch.randint(40, (9, 5))), "b": Rows(torch.randint(40, (2, 5)))},
    )
    figures = WindowScorer(model).metrics(sources, {"a": 0.25, "b": 0.75})
    a, b = (score(model, sources[name].ids)["nll"] for name in "ab")
    assert figures["sources"]["b"]["nll"] == b and figures["nll"] == pytest.approx(0.25 * a + 0.75 * b)
