from pathlib import Path

import pytest

from freetf.cli import train
from freetf.experiments import runner
from freetf.experiments.report.runs import Run, RunMetrics
from freetf.experiments.run_reader import compared_settings


@pytest.fixture
def trained(monkeypatch):
    """The names of the jobs so far, which run in this process to save their imports."""
    names = []

    def run_here(jobs, *_):
        for name, arguments in jobs.items():
            names.append(name)
            assert train.run(arguments) == 0

    monkeypatch.setattr(runner, "run_jobs", run_here)
    return names


@pytest.fixture
def make_run():
    def make(
        name, seed=0, *, nll=2.0, latent_bits=2, step=4, scored_tokens=64, changes=(), fingerprint=(), **more
    ):
        settings = {"seed": seed, "model.latent_bits": latent_bits, "model.free_bits": 0.5, "train.steps": 4}
        settings |= {"train.final_free_bits": None, "logger.name": "none"} | dict(changes)
        metrics = [
            {"step": i, "train/ce": 3.0 / i, "train/kl_bits": 0.25, "train/tokens_per_s": 100 if i > 1 else 1}
            for i in range(1, step + 1)
        ]
        metrics = [record | {"train/lr": 0.1, "train/grad_norm": 1.0} for record in metrics]
        if metrics:
            metrics[0]["train/ce"] = None
            metrics[-1] |= {
                "val/nll": nll,
                "val/ce": 1.5,
                "val/kl_bits": 0.25,
                "val/scored_tokens": scored_tokens,
            }
            metrics[-1] |= {f"val/kl_per_bit/{bit:02d}": 0.125 for bit in range(latent_bits)}
        return Run(
            Path(name),
            name,
            settings,
            compared_settings(settings),
            {"documents": "d", "tokenizer": "t"} | dict(fingerprint),
            1000,
            RunMetrics(metrics),
            **more,
        )

    return make


@pytest.fixture
def likelihood():
    def make(pf_nll, slack=0.0, text="one"):
        """Of windows with 10 targets each, and these nats per token. `nll` is higher by `slack`."""
        sums = {"targets": [10] * len(pf_nll), "pf_nll": [10 * x for x in pf_nll]}
        return {
            "text": text,
            "sources": {"a": sums | {"weight": 1.0, "nll": [10 * (x + slack) for x in pf_nll]}},
        }

    return make
