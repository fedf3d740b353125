import json

import pytest
import torch

from freetf import FreeTransformer, load
from freetf.advice import AUTOENCODER, COLLAPSED, IGNORED, diagnose
from freetf.cli import train
from freetf.inference.batches import model_inputs, sample_noise
from freetf.lightning import callbacks
from freetf.runs.settings import as_settings
from freetf.runs.spec import make_spec


@pytest.mark.parametrize("scope", ["token", "sequence"])
def test_accumulated_rows_of_3_and_29_targets_give_the_full_batchs_gradient(scope, tmp_path):
    pairs = [
        {"prompt": f"{i:02d}" * (13 if i % 2 else 1), "completion": "ab" * (1 if i % 2 else 14)}
        for i in range(40)
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    settings = [
        *("model=free_tiny", "model.free_bits=0.01", f"model.free_bits_scope={scope}", "logger=none"),
        *("data=files", f"data.path={tmp_path}/pairs.jsonl", "data.tokenizer=bytes", "data.seq_len=32"),
        *("data.prompt_field=prompt", "data.completion_field=completion", "trainer.accelerator=cpu"),
        *("train.steps=1", "train.batch_size=6", "train.micro_batch_size=1", f"run_dir={tmp_path}/run"),
        # With so large an epsilon, AdamW's first step is plain gradient descent at a rate of 1.
        *("optimizer=adamw", "optimizer.lr=1e6", "optimizer.eps=1e6", "optimizer.weight_decay=0"),
        *("optimizer.clip=0.1", "optimizer.warmup=0", "optimizer.final_lr=1"),
    ]
    assert train.run(settings) == 0

    spec = make_spec(as_settings(settings))
    corpus = spec.prepare_data()
    batch = corpus.train_batch(range(6), seed=0)
    assert set((batch["targets"] != -100).sum(1).tolist()) == {3, 29}
    model = FreeTransformer(spec.settled(corpus).model)
    model.initialise(0)
    out = model(**model_inputs(batch, model.device), noise=sample_noise(0, "train", range(6), 32, 16))
    out.loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    logged = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert (
        logged["train/loss"] == pytest.approx(out.loss.item(), rel=1e-5)
        and logged["train/loss"] > logged["train/ce"]
    )
    assert logged["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-5) and norm > 0.1
    expected = {name: parameter.detach() - parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(load(tmp_path / "run")[0].state_dict(), expected, atol=1e-7, rtol=1e-6)


def test_a_sample_that_fails_costs_no_work(job, run, monkeypatch, caplog):
    def generate(*_, **__):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(callbacks, "generate", generate)
    assert train.run([*job, "train.steps=2"]) == 0
    assert "no sample at step 2 (out of memory)" in caplog.text
    assert json.loads((run / "summary.json").read_text())["step"] == 2 and load(run)


@pytest.mark.parametrize(
    ("ce", "kl", "prior_ce", "expected"),
    [
        (4.1, 0.2, 4.104, IGNORED),
        (4.1, 0.005, 4.14, COLLAPSED),  # whatever the gain seems to be
        (0.01, 0.4, 3, None),  # a latent that holds just what the text leaves open
        (3.9, 0.35, 4.3, None),
        (0.1, 0.7, 0.7, None),
        (0.005, 5, 1.5, AUTOENCODER),
        (1.5, 2.8, 9, AUTOENCODER),
    ],
)
def test_diagnosis(ce, kl, prior_ce, expected):
    metrics = {"ce": ce, "nll": ce + kl, "prior_ce": prior_ce, "latent_gain": prior_ce - ce}
    assert diagnose(metrics | {"kl_bits": kl / 0.693}) == expected


def test_one_latent_for_a_long_window_may_hold_little_per_token():
    metrics = {"ce": 3.0, "nll": 3.005, "prior_ce": 3.012, "latent_gain": 0.012, "kl_bits": 0.007}
    assert diagnose(metrics | {"kl_per_bit/00": 0.9, "kl_per_bit/01": 0.9}) is None
    assert diagnose(metrics | {"kl_per_bit/00": 0.004, "kl_per_bit/01": 0.003}) == COLLAPSED
