"""What `trainer.precision=auto` means on a CPU."""

import pytest
import torch

import freetf
from freetf.runs import precision
from tests import hooks
from tests.jobs import assert_identical, column, launch

WIDE = ["model.d_model=128", "train.steps=4", "train.particles=0"]


def types_in_run(settings, folder):
    """The types of the logits' features in the passes with a gradient, and in the others."""
    seen = {True: set(), False: set()}

    class Watched(freetf.FreeTransformer):
        def head_factors(self, x):
            seen[torch.is_grad_enabled()].add(x.dtype)
            return super().head_factors(x)

    freetf.train(settings, folder, model=Watched)
    return seen[True], seen[False]


@pytest.mark.parametrize(
    ("has_bf16", "key", "steps"),
    [
        (True, "trainer.precision=auto", torch.bfloat16),
        (False, "trainer.precision=auto", torch.float32),
        (True, "trainer.precision=fp32", torch.float32),
        (True, "model.d_model=16", torch.float32),
    ],
)
def test_only_steps_that_gain_by_it_are_in_bf16(monkeypatch, tiny, run, has_bf16, key, steps):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: has_bf16)
    assert types_in_run([*tiny, *WIDE, key], run) == ({steps}, {torch.float32})


@pytest.mark.slow
@pytest.mark.parametrize("precision_key", ["auto", "bf16"])
def test_sharding_loses_no_micro_batch(tiny, tmp_path, precision_key):
    settings = [*tiny, *WIDE, "train.steps=1", "train.batch_size=4", "train.micro_batch_size=2"]
    freetf.train([*settings, "trainer.precision=fp32"], tmp_path / "plain")
    # In a process of its own, since its process group would outlast the test.
    keys = [f"trainer.precision={precision_key}", "trainer=fsdp", f"run_dir={tmp_path / 'sharded'}"]
    ending = launch([*settings, *keys], hooks=[hooks.pretend_to_have_bf16()])
    assert ending.status == 0, ending.output
    plain, sharded = (column(tmp_path / name, "train/grad_norm") for name in ("plain", "sharded"))
    assert sharded == pytest.approx(plain, rel=0.02)


def test_a_run_in_bf16_resumes_exactly_and_is_fine_tuned_in_float32(monkeypatch, tiny, run, tmp_path):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: True)
    freetf.train([*tiny, *WIDE], unbroken := tmp_path / "unbroken")
    for stop in (["train.stop_at=2"], []):
        freetf.train([*tiny, *WIDE, *stop], run)
    assert_identical(run, unbroken)
    assert types_in_run([*tiny, *WIDE, f"init_from={run}"], tmp_path / "tuned")[0] == {torch.float32}
