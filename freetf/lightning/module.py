"""The LightningModule: one optimizer step."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from freetf.inference.batches import model_inputs
from freetf.lightning.datamodule import Step
from freetf.lightning.optimizers import build_optimizers, freeze_first_half, lr_factor
from freetf.lightning.parallel import assign, compile_block, gather, local, parallelise
from freetf.model.precision import autocast
from freetf.model.transformer import FreeTransformer
from freetf.runs.launch import Cluster, on_first_rank, together
from freetf.runs.saving import restore_optimizers, restore_weights
from freetf.runs.spec import RunSpec
from freetf.runs.state import RunState
from freetf.runs.stopping import StopRequests


class FreeTransformerModule(LightningModule):
    """Optimizes by hand: Lightning's accumulation weighs micro-batches, not targets, alike, and cannot skip
    a step. `record` holds the figures of the step just made, for the callbacks.
    """

    def __init__(self, spec: RunSpec, cluster: Cluster, stop: StopRequests, resume_from: Path | None) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.spec, self.settings, self.cluster, self.stop = spec, spec.settings, cluster, stop
        self.resume_from = resume_from
        self.state = RunState()
        self.record: dict[str, Any] = {}
        self.updaters: list[Optimizer] = []

    def configure_model(self) -> None:
        settings, device = self.settings, self.trainer.strategy.root_device
        with torch.device("meta"):
            self.model = model = FreeTransformer(self.spec.model)
        if settings.train.freeze_first_half:
            freeze_first_half(model)
        compiled = device.type == "cuda" if settings.trainer.compile is None else settings.trainer.compile
        parallelise(
            model,
            recompute=settings.trainer.activation_checkpointing,
            compiler=compile_block if compiled else None,
            mesh=self._mesh() if settings.trainer.strategy == "fsdp" else None,
            bf16=self.cluster.precision == "bf16",
        )
        model.to_empty(device=device)
        self.resume_from = on_first_rank(lambda: self.resume_from)
        if self.resume_from is not None:
            self.state = restore_weights(self.resume_from, model)
        elif settings.init_from is None:
            model.initialise(settings.seed, assign)
        else:
            with together():
                weights = self.spec.starting_weights()
            with torch.no_grad():
                for name, parameter in model.named_parameters():
                    assign(parameter, weights.pop(name))

    def _mesh(self) -> DeviceMesh:
        cluster = self.cluster
        if self.settings.trainer.shard_within_node:
            shape, names = (cluster.nodes, cluster.devices), ("replicate", "shard")
            return init_device_mesh(cluster.accelerator, shape, mesh_dim_names=names)
        return init_device_mesh(cluster.accelerator, (cluster.size,))

    def configure_optimizers(self) -> list[Optimizer]:
        self.updaters = build_optimizers(self.model, self.settings.optimizer)
        return self.updaters

    def on_train_start(self) -> None:
        if self.resume_from is not None:
            restore_optimizers(self.resume_from, self.model, self.updaters)
        self._idle_since = time.perf_counter()

    def transfer_batch_to_device(self, batch: Step, device: torch.device, dataloader_idx: int) -> Step:
        return batch  # each micro-batch moves when its turn comes

    def training_step(self, batch: Step, batch_idx: int) -> None:
        started, state, settings = time.perf_counter(), self.state, self.settings
        state.step += 1
        # Gradients are divided by a constant now, and set right once all ranks have counted their targets.
        nominal = settings.train.batch_size * settings.data.seq_len
        sums = self._accumulate(batch, self.cluster.size / nominal)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        norm = gather(torch.nn.utils.get_total_norm(gradients, foreach=self.device.type == "cuda"))

        counts = torch.tensor(
            [sum(batch["targets"]), batch["tokens"], *self.stop.ballot()], dtype=torch.float64
        )
        pooled = torch.cat(
            [norm.view(1) / self.cluster.size, sums, counts.to(self.device, non_blocking=True)]
        )
        if self.cluster.size > 1:
            dist.all_reduce(pooled)
        raw_norm, loss, ce, kl, targets, tokens, *votes = pooled.tolist()  # the step's one host sync
        self.stop.count(votes)
        targets = max(targets, 1)
        grad_norm = raw_norm * nominal / targets
        factor = lr_factor(settings.optimizer, state.step, settings.train.steps)
        finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if finite:
            clipping = min(1.0, (settings.optimizer.clip or math.inf) / max(grad_norm, 1e-12))
            self._update(gradients, clipping * nominal / targets, factor)
        for optimizer in self.updaters:
            # DDP's gradients are views of its buckets; new ones would take the memory twice.
            optimizer.zero_grad(set_to_none=not isinstance(self.trainer.strategy, DDPStrategy))

        seconds = time.perf_counter() - self._idle_since
        state.skipped_in_a_row = 0 if finite else state.skipped_in_a_row + 1
        state.tokens += int(tokens)
        state.seconds += seconds
        self.record = {
            "step": state.step,
            "tokens": state.tokens,
            "train/loss": loss / targets,
            "train/ce": ce / targets,
            "train/kl_bits": kl / targets / math.log(2),
            "train/lr": settings.optimizer.lr * factor,
            "train/grad_norm": grad_norm,
            "train/skipped": int(not finite),
            "train/seconds": state.seconds,
            "train/tokens_per_s": tokens / seconds,
            "train/data_wait": (started - self._idle_since) / seconds,
        }

    def on_train_batch_end(self, *_: Any) -> None:
        self._idle_since = time.perf_counter()  # after the callbacks, so validation and saves are not timed

    def _accumulate(self, batch: Step, scale: float) -> Tensor:
        """Backpropagates `scale` times this rank's summed loss; returns its sums of loss, ce and KL."""
        sums = torch.zeros(3, dtype=torch.float64, device=self.device)
        for index, (part, targets) in enumerate(zip(batch["micro_batches"], batch["targets"], strict=True)):
            with self._gradient_sync(index == len(batch["targets"]) - 1):
                with autocast(self.device, self.cluster.precision):
                    out = self.model(**model_inputs(part, self.device), free_bits=self._free_bits())
                self.manual_backward(out.loss * (targets * scale))
            sums += torch.stack([out.loss * targets, out.ce.sum(), (out.kl * out.charged).sum()]).detach()
        return sums

    def _free_bits(self) -> float:
        first, last = self.spec.model.free_bits, self.settings.train.final_free_bits
        return first if last is None else first + (last - first) * self.state.step / self.settings.train.steps

    @contextmanager
    def _gradient_sync(self, wanted: bool) -> Iterator[None]:
        strategy = self.trainer.strategy
        if isinstance(self.model, FSDPModule):
            self.model.set_requires_gradient_sync(wanted)
        with (
            strategy.block_backward_sync()
            if isinstance(strategy, DDPStrategy) and not wanted
            else nullcontext()
        ):
            yield

    def _update(self, gradients: list[Tensor], gradient_scale: float, lr_share: float) -> None:
        if gradient_scale != 1:
            with torch.no_grad():
                torch._foreach_mul_([local(gradient) for gradient in gradients], gradient_scale)
        for optimizer in self.updaters:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * lr_share
            optimizer.step()
