from dataclasses import replace

import pytest
import torch

import freetf
from freetf.errors import UserError
from freetf.lightning.module import MicroBatches
from freetf.model.cost import count_parameters
from freetf.runs import capacity
from freetf.runs.capacity import Capacity
from freetf.runs.settings import as_settings
from freetf.runs.spec import make_spec
from tests.jobs import assert_agrees


def planned(command, memory):
    spec = make_spec(as_settings(command))
    return Capacity(spec.model, spec.settings, 1, 1, False, memory)


class Cramped(freetf.FreeTransformerModule):
    """Has room for two rows. With more it fails in the backward pass, when some gradients are there."""

    def loss(self, batch):
        def allocate(*_):
            torch.empty(2**62 if len(batch["tokens"]) > 2 else 0, dtype=torch.uint8)

        with self.model.embedding.register_forward_hook(lambda _, __, x: x.register_hook(allocate) and None):
            return super().loss(batch)


def test_auto_steps_down_and_ends_as_a_fixed_micro_batch_does(unbroken, tiny, run, caplog):
    freetf.train([*tiny, "train.micro_batch_size=auto", "train.particles=0"], run, module=Cramped)
    assert "with 6 sequences in a pass: going on with 3" in caplog.text and "going on with 2" in caplog.text
    assert_agrees(run, unbroken().run)


def test_running_out_of_memory_names_the_micro_batch(tiny, run):
    with pytest.raises(UserError, match=r"out of memory: set train\.micro_batch_size below 3 or to auto"):
        freetf.train([*tiny, "train.micro_batch_size=3"], run, module=Cramped)


@pytest.mark.parametrize(("sharded", "exchanging"), [(True, False), (False, True)])
def test_work_that_other_ranks_wait_for_is_never_begun_again(sharded, exchanging):
    micro_batches, tries = MicroBatches(None, automatic=True), []

    def work(parts):
        tries.append(len(parts))
        micro_batches.committed |= exchanging
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError):
        micro_batches.run(work, {"tokens": torch.zeros(4, 2)}, sharded)
    assert tries == [1]


def test_auto_takes_the_fewest_equal_passes_that_fit():
    plan = planned("train.batch_size=12 train.micro_batch_size=auto", 1e12)
    assert plan.rows() == 12
    for fitting, chosen in ((11.5, 6), (5.5, 4), (0, 1)):
        low, high = (sum(plan.estimate(rows).values()) for rows in (int(fitting), int(fitting) + 1))
        assert replace(plan, memory=(low + high) / 2 / capacity.USABLE).rows() == chosen


@pytest.mark.parametrize("layers", [3, 7, 10])
def test_the_estimate_counts_every_block(layers):
    plan = planned(f"model=free_tiny model.n_layers={layers}", 1e12)
    assert plan.estimate(1)["weights"] == 4 * count_parameters(plan.config)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("model.n_layers=1000 model.d_model=4096", "Lower the model's sizes"),
        ("model.d_model=1048576 model.d_ff=1048576 model.n_layers=1024", "Lower the model's sizes"),
        ("model.d_ff=1000000", "Lower the model's sizes"),
        ("model.latent_bits=60 model.latent_groups=3 model.d_model=1024", "Lower the model's sizes"),
        ("data.seq_len=1000000 model.latent_groups=1", "data.seq_len"),
        ("train.batch_size=10000", "set train.micro_batch_size below 10,000 or to auto"),
        ("train.batch_size=1000000000 train.micro_batch_size=auto", "or train.batch_size"),
    ],
)
def test_a_run_far_beyond_the_memory_is_refused_before_its_data_is_read(command, named, run, monkeypatch):
    monkeypatch.setattr(capacity, "device_memory", lambda accelerator: 8e9)
    monkeypatch.setattr(freetf.CorpusDataModule, "setup", None)
    with pytest.raises(UserError, match=r"each process has 8\.0 GB") as caught:
        freetf.train(f"trainer.accelerator=cpu {command}", run)
    assert named in str(caught.value) and not run.exists()
