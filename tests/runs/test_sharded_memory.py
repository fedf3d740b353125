"""The 8B recipe's step as rank 0 of 32, on tensors that have shapes and no values."""

import lightning
import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from freetf.inference.batches import split_rows
from freetf.lightning import parallel
from freetf.model import latent
from freetf.model.ops import cross_entropy
from freetf.runs.components import RunComponents
from freetf.runs.memory import estimate_memory
from freetf.runs.settings import as_settings
from freetf.runs.spec import make_spec
from tests.tiny import plain_formulas

pytestmark = pytest.mark.slow

NODES, DEVICES = 4, 8


@pytest.fixture
def mesh(monkeypatch):
    plain_formulas(monkeypatch)  # as on a GPU
    monkeypatch.setattr(cross_entropy, "CPU_LOGITS", cross_entropy.GPU_LOGITS)
    monkeypatch.setattr(latent, "CPU_TILE", latent.GPU_TILE)
    monkeypatch.setattr(parallel, "materialise", lambda *_: None)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=NODES * DEVICES)
    yield init_device_mesh("cpu", (NODES * DEVICES, 1), mesh_dim_names=("data_parallel", "tensor_parallel"))
    dist.destroy_process_group()


class PeakTracker(MemTracker):
    """torch's also keeps a peak for each module, in a time that grows with the square of their number."""

    peak = 0

    def _update_peak_stats(self, _):
        self.peak = max(self.peak, self._curr_mem_snap.get(torch.device("cpu"), {}).get("Total", 0))


def traced_step(module, mesh, rows, length):
    """Bytes at the peak of two of the module's own passes, and those that the first update adds."""
    module.trainer = trainer = lightning.Trainer(
        accelerator="cpu", precision="bf16-mixed", logger=False, enable_checkpointing=False
    )
    trainer.strategy.connect(module)
    module._device_mesh = mesh
    module.configure_model()
    with FakeTensorMode(allow_non_fake_inputs=True), PeakTracker() as tracker:
        module.model.to_empty(device="cpu")
        optimizer, backward = module.configure_optimizers(), module.manual_backward
        module.manual_backward = lambda loss: (backward(loss), tracker.reset_mod_stats())
        tokens = torch.zeros(2 * rows, length, dtype=torch.long)
        batch = {"tokens": tokens, "targets": tokens, "sample_index": range(len(tokens))}
        module._accumulate(optimizer, torch.ones(()), split_rows(batch, rows))
        assert all(p.grad.placements == p.placements for p in module.parameters())
        peak = tracker.peak
        optimizer.step()
    return peak, sum(parallel.local(x).nbytes for state in optimizer.state.values() for x in state.values())


@pytest.mark.parametrize("changes", ["", "trainer.reduce_each_micro_batch=true model.n_layers=4"])
def test_the_traced_peak_is_the_estimates(mesh, changes):
    settings = as_settings(f"experiment=free_8b trainer.precision=bf16 trainer.compile=false {changes}")
    spec, rows = make_spec(settings), settings.train.micro_batch_size
    module = RunComponents(settings).build_module(spec, gpu=False)
    peak, moments = traced_step(module, mesh, rows, settings.data.seq_len)
    estimate = estimate_memory(spec.model, settings, DEVICES, NODES, gpu=True)
    assert moments == pytest.approx(estimate["optimizer"], rel=0.01)
    # Uncompiled, a chunk of logits has two float32 copies that the fused kernel of a GPU never stores.
    assert peak + moments - 8 * cross_entropy.GPU_LOGITS == pytest.approx(sum(estimate.values()), rel=0.1)
