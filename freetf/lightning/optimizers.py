"""Which parameter gets which update, decay and learning rate."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.optim import Optimizer

from freetf.lightning.muon import MuonWithAdamW
from freetf.model.lora import adapted, add_adapters
from freetf.model.transformer import FreeTransformer, is_latent
from freetf.settings import OptimizerConfig

# Adapters start at zero, and need a higher rate than what trains in full.
LORA_OPTIMIZER = OptimizerConfig(lr=1e-3, latent_lr=1e-4)
PEAK_LR = "peak_lr"  # in each group that an OptimizerConfig made; the schedule scales it


def is_hidden_matrix(name: str, parameter: torch.Tensor) -> bool:
    return parameter.ndim == 2 and name.startswith(("blocks.", "encoder.block.", "encoder.blocks."))


def freeze_lower_half(model: FreeTransformer) -> None:
    """The embedding, with a head tied to it, and the blocks before the injection."""
    for module in (model.embedding, model.blocks[: model.config.first_half_layers]):
        module.requires_grad_(False)


def choose_trained(
    model: FreeTransformer,
    freeze_first_half: bool,
    lora_rank: int | None,
    lora_alpha: float | None,
    lora_embeddings: bool,
    seed: int,
) -> None:
    """Freezes what is not to train. With LoRA, a frozen first half gets no adapters."""
    add_adapters(model, lora_rank, lora_alpha, seed, freeze_first_half * model.config.first_half_layers)
    if freeze_first_half:
        freeze_lower_half(model)
    if lora_embeddings:
        for part in filter(None, (model.embedding, model.head)):
            part.requires_grad_(True)


def build_optimizer(parameters: Mapping[str, torch.Tensor], config: OptimizerConfig) -> Optimizer:
    """For parameters under their names in the model."""
    alike, lora = defaultdict(list), bool(adapted(parameters))
    for name, parameter in parameters.items():
        if not parameter.requires_grad:
            continue
        muon = config.name == "muon" and is_hidden_matrix(name, parameter)
        lr = (config.muon_lr if muon else None) or config.lr
        # The adapters' rate would wreck a pretrained embedding.
        if is_latent(name) or (lora and name.startswith(("embedding.", "head."))):
            lr = config.latent_lr or lr
        if name.startswith("table."):
            lr = config.table_lr or lr
        decays = parameter.ndim == 2 and not name.startswith(("embedding.", "table."))
        alike[muon, lr, config.weight_decay if decays else 0.0].append(parameter)
    groups = [
        {"params": members, "muon": muon, "weight_decay": decay, "lr": lr, PEAK_LR: lr, "base_lr": config.lr}
        for (muon, lr, decay), members in alike.items()
    ]
    adamw = torch.optim.AdamW(groups, betas=(config.beta1, config.beta2), eps=config.eps, fused=True)
    return MuonWithAdamW(adamw, config.momentum) if config.name == "muon" else adamw


def lr_factor(config: OptimizerConfig, step: int, steps: int) -> float:
    """The share of the peak learning rate at `step`, which counts from 1 to `steps`."""
    warmup = config.warmup_length(steps)
    if step <= warmup:
        return step / warmup
    if config.schedule == "cosine":
        left = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:
        decay = config.decay_length(steps)
        left = min(1.0, (steps - step) / decay) if decay else 1.0
    return config.final_lr + (1 - config.final_lr) * left
