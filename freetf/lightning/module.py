"""The LightningModule: the objective, and the update."""

import gc
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any, Self, TypeVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from freetf.config.keys import POSITIVE, ramp
from freetf.config.schema import ModuleOptions, OptimizerConfig
from freetf.devices import is_out_of_memory
from freetf.distributed import rank_and_size
from freetf.errors import UserError
from freetf.inference.batches import as_batch, model_inputs, openings, sample_noise, split_rows
from freetf.inference.likelihood import LN2, Metrics, WindowScorer, gather_and_summarise
from freetf.legacy.weights import lightning_bos_id
from freetf.lightning import parallel
from freetf.lightning.datamodule import CorpusDataModule
from freetf.lightning.loggers import log_float64, scalars
from freetf.lightning.optimizers import (
    LORA_OPTIMIZER,
    PEAK_LR,
    build_optimizer,
    lr_factor,
    refuse_untrained_marker,
    select_trainable,
)
from freetf.model.config import FreeTransformerConfig
from freetf.model.latent import IGNORE
from freetf.model.modes import N_SUMS, OPENING
from freetf.model.precision import without_autocast
from freetf.model.transformer import FreeTransformer, Output
from freetf.weights.folder import class_name

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """The keys of `trainer` that the module applies. They change memory and speed, and no result."""

    compile: bool
    activation_checkpointing: bool
    shard_within_node: bool
    reduce_each_micro_batch: bool


class FreeTransformerModule(LightningModule):
    """Trains a FreeTransformer. Override `loss` to change the objective.

    One batch is one optimizer step, which the module takes itself: Lightning's accumulation weighs
    micro-batches, not targets, alike, and cannot skip a step that is not finite.
    """

    def __init__(
        self,
        model: FreeTransformer,
        optimizer: OptimizerConfig | Callable[[Iterable], Optimizer] | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        *,
        clip: float | None = None,
        seed: int = 0,
        compile: bool = False,
        activation_checkpointing: bool = False,
        shard_within_node: bool = False,
        reduce_each_micro_batch: bool = False,
        **options: Any,
    ) -> None:
        """
        Args:
            model: The network. One on the meta device is filled in after sharding.
            optimizer: An OptimizerConfig, or a function from the parameters to a torch optimizer.
            scheduler: A function from the optimizer to a torch scheduler, in place of the config's schedule.
            clip: The largest gradient norm, in place of the config's. Your own optimizer has no other.
            seed: Of a meta model's weights, and of the latent noise for a loader of your own.
            compile: Compiles each block for training.
            activation_checkpointing: Recomputes each block in the backward pass.
            shard_within_node: Under FSDP2, shards within each node and replicates across nodes.
            reduce_each_micro_batch: Under FSDP2, keeps the gradients sharded between micro-batches.
            options: The fields of ModuleOptions, such as `micro_batch_size`, `z_loss` and `lora_rank`.
                Each means what the `train` key of that name does.
        """
        super().__init__()
        self.automatic_optimization = False
        if options.pop("from_checkpoint", False):  # which may hold a subclass's arguments too
            options = {key.name: options[key.name] for key in fields(ModuleOptions) if key.name in options}
        self.options = ModuleOptions(**options)
        self.layout = Layout(compile, activation_checkpointing, shard_within_node, reduce_each_micro_batch)
        # A checkpoint holds both configs as plain dictionaries.
        self.model = FreeTransformer(FreeTransformerConfig(**model)) if isinstance(model, Mapping) else model
        optimizer = OptimizerConfig(**optimizer) if isinstance(optimizer, Mapping) else optimizer
        default = replace(LORA_OPTIMIZER) if self.options.lora_rank else OptimizerConfig()
        self.optimizer: Any = optimizer or default
        self.scheduler, self.clip, self.seed = scheduler, clip, seed
        self._check_arguments()
        self.save_hyperparameters(self._arguments())
        select_trainable(self.model, self.options, seed)
        size: Any = self.options.micro_batch_size
        self.micro_batches = MicroBatches(None if size == "auto" else size, automatic=size == "auto")
        self.tokens = 0  # trained on so far, over all ranks
        self.train_metrics: dict[str, float] = {}  # of the last step
        self.val_metrics: Metrics = {}  # of the last validation

    @_restricted_classmethod  # as Lightning's own: on an instance it would leave the weights as they were
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """Lightning's method. It hands every stored argument to `__init__`, which has to know of that."""
        return super().load_from_checkpoint(*args, **kwargs, from_checkpoint=True)

    def forward(self, tokens: Tensor | Mapping[str, Any], *args: Any, **kwargs: Any) -> Output:
        """The model's own arguments, or a batch as `loss` gets it. Training adds its schedules and z-loss."""
        if self._trainer is not None and self.trainer.training:
            kwargs = self._training_arguments() | kwargs
        if isinstance(tokens, Mapping):
            batch = as_batch(tokens) if "input_ids" in tokens else tokens
            return self.model(**model_inputs(batch, self.model.device) | kwargs)
        return self.model(tokens, *args, **kwargs)

    def loss(self, batch: dict[str, Any]) -> Tensor:
        """The objective on one micro-batch, as a mean over its scored targets.

        `batch` has `tokens` and `targets` (B, T), `noise` (B, T, H), and whatever else the loader gave.
        """
        return self(batch).loss

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = as_batch(batch)
        if "noise" not in batch:
            batch["noise"] = self._noise(batch)
        optimizer: Any = self.optimizers()
        self._follow_schedule()
        evaluations = []  # an optimizer such as L-BFGS asks for several

        def closure() -> Tensor:
            evaluations.append(self._compute_gradient(batch, optimizer))
            return torch.tensor(evaluations[-1]["train/loss"])

        # Lightning's autocast covers this whole method, and only the forward passes should have it.
        with without_autocast(batch["tokens"]):
            optimizer.step(closure=closure)
        metrics = evaluations[0]
        self.tokens += int(metrics.pop("tokens"))
        self.train_metrics = {"tokens": self.tokens} | metrics
        log_float64(self, self.train_metrics, on_bar=("train/loss", "train/kl_bits"))
        self._follow_schedule()
        if (scheduler := self.lr_schedulers()) and not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()  # type: ignore[union-attr]
        return torch.tensor(metrics["train/loss"])

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        batch, (rank, ranks) = as_batch(batch), rank_and_size()
        (source,) = batch.get("val_source", {str(dataloader_idx): 1.0}).items()  # its name and weight
        parts = self._scored[source]
        if "val_index" not in batch:
            seen = sum(len(part["index"]) for part in parts)
            batch["val_index"] = [(seen + row) * ranks + rank for row in range(len(batch["tokens"]))]

        def score(part: dict[str, Any]) -> dict[str, Tensor]:
            sums = WindowScorer(self.model, reach=True).score(part, part["val_index"])
            sums["index"] = torch.tensor(part["val_index"])
            return {name: value.cpu() for name, value in sums.items()}

        parts += self.micro_batches.run(lambda split: list(map(score, split)), batch, self._sharded)

    def on_validation_epoch_start(self) -> None:
        self._scored: dict[tuple[str, float], list[dict[str, Tensor]]] = defaultdict(list)

    def on_validation_epoch_end(self) -> None:
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # with no backward pass to follow, the root would keep its whole weights
        self.val_metrics = gather_and_summarise(self._scored)
        prefix = "test" if self.trainer.testing else "val"
        log_float64(self, scalars(prefix, self.val_metrics), on_bar=("val/nll",), epoch=True)
        training = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        if training and isinstance(scheduler := self.lr_schedulers(), ReduceLROnPlateau):
            scheduler.step(self.val_metrics["nll"])

    test_step = validation_step
    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end

    def configure_optimizers(self) -> Any:
        if isinstance(self.optimizer, OptimizerConfig):
            named = {name.removeprefix("model."): p for name, p in self.named_parameters()}
            optimizer = build_optimizer(named, self.optimizer)
        else:
            optimizer = self.optimizer([p for p in self.parameters() if p.requires_grad])
        if self.scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": self.scheduler(optimizer), "interval": "step"}]

    def configure_model(self) -> None:
        """Applies checkpointing, compile and sharding, and fills in a model that is on the meta device."""
        if self._trainer is None or isinstance(self.model, FSDPModule):
            return
        device, layout = self.trainer.strategy.root_device, self.layout
        empty = self.model.device.type == "meta"
        compiler = parallel.compile_block if layout.compile else None
        parallel.wrap_blocks(self.model, layout.activation_checkpointing, compiler)
        if self.device_mesh is not None:
            mesh = parallel.data_mesh(self.device_mesh, self.trainer.num_nodes, layout.shard_within_node)
            parallel.shard(self, self.model, mesh, bf16=self.trainer.precision == "bf16-mixed")
        if empty:
            parallel.materialise(self.model, device, self.seed)

    def configure_callbacks(self) -> list:
        """Refuses Trainer options that cannot apply, before Lightning's own checks, which name no cure."""
        trainer = self.trainer
        sharded_otherwise = isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy)
        cures = {
            "gradient_clip_val": trainer.gradient_clip_val and "give FreeTransformerModule clip=...",
            "accumulate_grad_batches": trainer.accumulate_grad_batches != 1
            and "raise the batch size, and give FreeTransformerModule micro_batch_size=...",
            "precision": trainer.precision == "16-mixed" and 'use precision="bf16-mixed"',
            "strategy": sharded_otherwise and "shard with ModelParallelStrategy(tensor_parallel_size=1, ...)",
        }
        if found := [
            f"this Trainer({name}=...) cannot apply: {cure}" for name, cure in cures.items() if cure
        ]:
            raise UserError("; ".join(found) + ".")
        return []

    def setup(self, stage: str) -> None:
        if self.device_mesh is not None:  # FSDP2 cannot train with buffers that it made in inference mode
            for loop in (self.trainer.validate_loop, self.trainer.test_loop, self.trainer.predict_loop):
                loop.inference_mode = False
        data, config = getattr(self.trainer, "datamodule", None), self.model.config
        tokenizer = getattr(data, "tokenizer", None)
        if tokenizer is not None and (size := len(tokenizer.get_vocab())) > config.vocab_size:
            raise UserError(
                f"the data's tokenizer has {size} tokens, and the model's vocab_size is "
                f"{config.vocab_size}: raise that to {size}, or use a smaller tokenizer."
            )
        if config.eos_id is None:
            self.model.config = replace(config, eos_id=getattr(data, "eos_id", None))
        if stage == "fit" and isinstance(data, CorpusDataModule):
            self.model.config = data.corpus.apply_to_config(self.model.config)

    def cpu(self) -> Any:
        """Leaves a meta model alone: Lightning calls this after an error, which a second one would hide."""
        return self if self.model.device.type == "meta" else super().cpu()

    def on_train_start(self) -> None:
        if not self.model.training:  # as `freetf.load` returns it
            self.model.train()
        data = getattr(self.trainer, "datamodule", None)
        if self.global_step == 0 and isinstance(data, CorpusDataModule):
            refuse_untrained_marker(self.model, data.corpus, lora=self.options.lora_rank is not None)
        self._follow_schedule()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["hyper_parameters"] = checkpoint.get("hyper_parameters", {}) | self._arguments()
        checkpoint["freetf"] = {
            "format_version": 1,
            "tokens": self.tokens,
            "eos_id": self.model.config.eos_id,
            "bos_id": self.model.config.bos_id,
            "model_class": class_name(self.model),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint["freetf"]
        if stored["model_class"] and not class_name(self.model):
            raise UserError(
                f"this checkpoint holds a {stored['model_class']}: build one, and pass it as model=."
            )
        self.tokens = stored["tokens"]
        if self.model.config.eos_id is None:
            self.model.config = replace(self.model.config, eos_id=stored["eos_id"])
        if (config := self.model.config).bos_id is None:
            bos_id = stored["bos_id"] if "bos_id" in stored else lightning_bos_id(checkpoint, config)
            self.model.config = replace(config, bos_id=bos_id)

    def _arguments(self) -> dict[str, Any]:
        """The arguments that `load_from_checkpoint` can repeat. Lightning loads only plain values."""
        arguments = {"model": asdict(self.model.config), "clip": self.clip, "seed": self.seed}
        if isinstance(self.optimizer, OptimizerConfig):
            arguments["optimizer"] = asdict(self.optimizer)
        return arguments | asdict(self.layout) | asdict(self.options)

    def _check_arguments(self) -> None:
        if not isinstance(self.model, FreeTransformer):
            raise UserError("model must be a FreeTransformer(config). To compile it, pass compile=True.")
        problems = []
        if isinstance(self.optimizer, OptimizerConfig):
            problems += self.optimizer.problems("optimizer.")
        elif not callable(self.optimizer):
            problems.append("optimizer must be an OptimizerConfig, or a function of the parameters")
        if not (self.scheduler is None or callable(self.scheduler)):
            problems.append("scheduler must be a function of the optimizer")
        if self.clip not in (None, math.inf) and not POSITIVE.allows(self.clip):
            problems.append(f"clip must be positive, not {self.clip}")
        if self.options.codes_first and (self.scheduler or not isinstance(self.optimizer, OptimizerConfig)):
            problems.append("codes_first sets the rates: leave it out with your own optimizer or scheduler")
        problems += self.options.problems()
        problems += self.options.misfits(self.model.config)
        if problems:
            raise UserError("; ".join(problems) + ".")

    def _training_arguments(self) -> dict[str, Any]:
        """The arguments of the model's `forward` that the options set in the step at hand."""
        options, config, arguments = self.options, self.model.config, dict[str, Any]()
        if options.z_loss:
            arguments["z_loss"] = options.z_loss
        if options.latent_delay and self.global_step < options.latent_delay_steps:
            arguments["delay"] = options.latent_delay
        for name, final in (("free_bits", options.final_free_bits), ("kl_floor", options.final_kl_floor)):
            if final is not None:
                first = getattr(config, name)
                arguments[name] = ramp(first, final, self.global_step + 1, self._total_steps())
        return arguments

    @property
    def _sharded(self) -> bool:
        return isinstance(self.model, FSDPModule)

    def _total_steps(self) -> int:
        if not 0 < (steps := self.trainer.estimated_stepping_batches) < math.inf:
            raise UserError("the schedule needs to know when the run ends: give the Trainer max_steps.")
        return int(steps)

    def _noise(self, batch: dict[str, Any]) -> Tensor:
        """The latent noise (B, T, H): by sample index, or for another loader by step, rank and row."""
        (rows, length), bits = batch["tokens"].shape, self.model.config.latent_bits
        if "sample_index" in batch:
            if not isinstance(getattr(self.trainer, "datamodule", None), CorpusDataModule):
                raise UserError("a CorpusDataModule's loader would repeat its samples: give fit datamodule=.")
            return sample_noise(
                batch["sample_seed"], "train", batch["sample_index"], length, bits, self.device
            )
        stream = f"step {self.global_step} rank {self.global_rank}"
        return sample_noise(self.seed, stream, range(rows), length, bits, self.device)

    def _is_scheduled(self, group: dict[str, Any]) -> bool:
        """Whether the config's schedule sets the group's rate. Any scheduler replaces it, the Tuner's too."""
        return PEAK_LR in group and not self.trainer.lr_scheduler_configs

    def _follow_schedule(self) -> None:
        """Sets the next step's rates. A scheduler would have state, which a new max_steps outdates."""
        for group in self.trainer.optimizers[0].param_groups:
            if self._is_scheduled(group):
                steps = self._total_steps()
                self._lr_factor = lr_factor(self.optimizer, min(self.global_step + 1, steps), steps)
                group["lr"] = group[PEAK_LR] * self._lr_factor
                if self._codes_alone() and group["params"][0] is not self.model.modes.weight:
                    group["lr"] = 0.0

    def _codes_alone(self) -> bool:
        """Whether only the modes' vectors train in this step. Once the decoder has joined in, it stays in."""
        share = self.options.codes_first if self.model.config.has_modes else 0
        early = share > 0 and self.global_step < round(share * self._total_steps())
        return early and not self.model.modes.measured.any()

    def _compute_gradient(self, batch: dict[str, Any], optimizer: Optimizer) -> dict[str, float]:
        """Leaves the clipped gradient of the mean loss over all ranks' targets; none if not finite."""
        ranks = self.trainer.world_size
        scored = batch["targets"] != IGNORE
        real = scored.any(1, keepdim=True) & batch.get("mask", torch.ones_like(scored))
        if self._codes_alone():
            batch = openings(batch, OPENING)
            scored = batch["targets"] != IGNORE
        counts = parallel.sum_over_ranks(torch.stack([scored.sum(), real.sum()]).double())
        total = counts[0].clamp(min=1)
        work = partial(self._accumulate, optimizer, total)
        sums, code_sums = self.micro_batches.run(work, batch, self._sharded)

        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        norm = parallel.gather(torch.nn.utils.get_total_norm(gradients, foreach=self.device.type == "cuda"))
        pooled = parallel.sum_over_ranks(torch.cat([norm.view(1).to(sums) / ranks, sums / total]))
        grad_norm, mean_loss, ce, kl, tokens = torch.cat([pooled, counts[1:]]).tolist()  # the one host sync
        finite = math.isfinite(mean_loss) and math.isfinite(grad_norm)
        group = optimizer.param_groups[0]
        clip = self.clip or (self.optimizer.clip if PEAK_LR in group else None) or math.inf
        if not finite:
            self.zero_grad()  # with no gradients, the optimizer's step changes nothing
        elif grad_norm > clip:
            with torch.no_grad():
                torch._foreach_mul_([parallel.local(gradient) for gradient in gradients], clip / grad_norm)
        lr = group["base_lr"] * self._lr_factor if self._is_scheduled(group) else float(group["lr"])
        codes = self._update_modes(code_sums) if finite and self.model.config.has_modes else {}
        return codes | {
            "tokens": tokens,
            "train/loss": mean_loss,
            "train/ce": ce,
            "train/kl_bits": kl / LN2,
            "train/lr": lr,
            "train/grad_norm": grad_norm,
            "train/skipped": int(not finite),
        }

    def _update_modes(self, sums: Tensor) -> dict[str, float]:
        """Moves the modes' running means by all ranks' sums. Returns their shares, and the bits they hold."""
        modes = self.model.modes
        modes.update(parallel.sum_over_ranks(sums), whole=not self._codes_alone())
        *shares, bits = torch.cat([modes.shares, modes.information(sums) / LN2]).tolist()
        return {"train/code_bits": bits} | {f"train/code_share/{k}": share for k, share in enumerate(shares)}

    def _accumulate(
        self, optimizer: Optimizer, total: Tensor, parts: list[dict[str, Any]]
    ) -> tuple[Tensor, Tensor]:
        """Backpropagates each part by its share of `total` targets.

        Returns the sums of loss, ce and KL, and those for `Modes.update`.
        """
        # DDP's gradients are views of its buckets; new ones would take the memory twice.
        optimizer.zero_grad(set_to_none=not isinstance(self.trainer.strategy, DDPStrategy))
        n_codes = self.model.config.n_codes
        sums, code_sums = total.new_zeros(3), total.new_zeros(N_SUMS + n_codes, n_codes)
        passes = len(parts)
        if self._sharded and "sample_index" not in parts[0]:
            # Each pass needs every rank, and another loader may have given this one fewer rows.
            passes = int(
                self.trainer.strategy.reduce(torch.tensor(passes, device=self.device), reduce_op="max")
            )
        outputs: list[Output] = []
        with self.model.register_forward_hook(lambda model, inputs, out: outputs.append(out)):
            for index in range(passes):
                part, counted = parts[index % len(parts)], index < len(parts)
                with self._gradient_sync(index == passes - 1):
                    with self.trainer.precision_plugin.forward_context():
                        loss = self.loss(part)
                    targets = (part["targets"] != IGNORE).sum() * counted
                    if index == passes - 1 and isinstance(self.trainer.strategy, DDPStrategy):
                        self.micro_batches.committed = True
                    # Times the ranks, since their gradients are averaged.
                    self.manual_backward(loss * (targets * self.trainer.world_size / total))
                sums += torch.stack([loss.detach().double() * targets, *_ce_and_kl(outputs, sums)]) * counted
                code_sums += sum(out.code_sums * counted for out in outputs if out.code_sums is not None)
                outputs.clear()
        return sums, code_sums

    @contextmanager
    def _gradient_sync(self, wanted: bool) -> Iterator[None]:
        """A block whose backward pass exchanges gradients between the ranks only if that is `wanted`."""
        strategy: Any = self.trainer.strategy
        if isinstance(self.model, FSDPModule):
            self.model.set_requires_gradient_sync(wanted or self.layout.reduce_each_micro_batch)
            self.model.set_requires_all_reduce(wanted)  # between nodes that replicate, once is enough
        blocked = isinstance(strategy, DDPStrategy) and not wanted
        with strategy.block_backward_sync() if blocked else nullcontext():
            yield


@dataclass
class MicroBatches:
    """How a batch is split into forward passes."""

    size: int | None  # rows in a pass; None for a batch's all
    automatic: bool
    # Whether the work has begun an exchange with other ranks. They would take a second try's for its rest.
    committed: bool = False

    def run(self, work: Callable[[list[dict[str, Any]]], T], batch: dict[str, Any], sharded: bool) -> T:
        """`work` on the parts of `batch`. If automatic, it starts again with halves when the memory runs out.

        A `sharded` model exchanges its weights in every pass, so it never starts again.
        """
        while True:
            parts, self.committed = split_rows(batch, self.size), sharded
            rows = len(parts[0]["tokens"])
            try:
                return work(parts)
            except (MemoryError, RuntimeError) as error:
                if self.committed or not (self.automatic and rows > 1 and is_out_of_memory(error)):
                    raise
            gc.collect()  # only now, since the error's traceback held the activations
            self.size = -(-rows // 2)
            log.warning(f"out of memory with {rows} sequences in a pass: going on with {self.size}.")


def _ce_and_kl(outputs: list[Output], like: Tensor) -> list[Tensor]:
    """The sums of cross-entropy and KL in the first of `loss`'s passes that had targets, or else NaN."""
    for out in outputs:
        if out.ce is not None and out.charged is not None:
            return [out.ce.sum().to(like), (out.kl.detach() * out.charged).sum().to(like)]
    return [like.new_tensor(math.nan)] * 2
