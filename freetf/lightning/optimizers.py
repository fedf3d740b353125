"""The optimizer: which parameters train, and with which update, decay and learning rate."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from freetf.config.schema import MODES_LR, ModuleOptions, OptimizerConfig
from freetf.distributed import rank_and_size
from freetf.errors import SharedError
from freetf.lightning.parallel import gather, local, shard_like
from freetf.model.layers import FEDEmbedding
from freetf.model.lora import adapted, add_adapters
from freetf.model.ops import baddbmm, matmul
from freetf.model.transformer import FreeTransformer, is_latent

if TYPE_CHECKING:  # the benchmarks need torch alone
    from freetf.data.corpus import Corpus

# Adapters start at zero, and need a higher rate than what trains in full.
LORA_OPTIMIZER = OptimizerConfig(lr=1e-3, latent_lr=1e-4)
PEAK_LR = "peak_lr"  # in each group that an OptimizerConfig made; the schedule scales it

# Tokens that pretraining never saw get the same gradients, so their rows in the head end up alike. This is
# the distance to the nearest row, as a share of the usual distance from the mean row. For <|im_end|> it is
# 0.02 in SmolLM2-135M, which never saw that marker, and 0.2 in SmolLM2-135M-Instruct.
UNTRAINED_DISTANCE = 0.05
_EXCHANGE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]

COEFFICIENTS, ITERATIONS = (3.4445, -4.775, 2.0315), 5  # of the Newton-Schulz polynomial, as in torch
STACK_ELEMENTS = 2**27  # bounds the scratch memory


def build_optimizer(parameters: Mapping[str, torch.Tensor], config: OptimizerConfig) -> Optimizer:
    """AdamW, or Muon beside it, for parameters under their names in the model."""
    alike, lora = defaultdict(list), bool(adapted(parameters))
    for name, parameter in parameters.items():
        if not parameter.requires_grad:
            continue
        muon = config.name == "muon" and is_hidden_matrix(name, parameter)
        lr = (config.muon_lr if muon else None) or config.lr
        # The adapters' rate would wreck a pretrained embedding.
        if is_latent(name) or (lora and name.startswith(("embedding.", "head."))):
            lr = config.latent_lr or lr
        if name.startswith(("table.", "modes.")):
            lr = config.table_lr or (MODES_LR if name.startswith("modes.") else lr)
        if name.startswith("embedding.B."):  # its steps are magnified by sqrt(d_model), and move every token
            lr *= config.projection_lr_scale
        decays = parameter.ndim == 2 and not name.startswith(("embedding.", "table.", "modes."))
        # The modes' vectors have a group of their own, as they may train before the rest.
        alike[muon, lr, config.weight_decay if decays else 0.0, name.startswith("modes.")].append(parameter)
    groups = [
        {"params": members, "muon": muon, "weight_decay": decay, "lr": lr, PEAK_LR: lr, "base_lr": config.lr}
        for (muon, lr, decay, _), members in alike.items()
    ]
    adamw = torch.optim.AdamW(groups, betas=(config.beta1, config.beta2), eps=config.eps, fused=True)
    return MuonWithAdamW(adamw, config.momentum) if config.name == "muon" else adamw


def is_hidden_matrix(name: str, parameter: torch.Tensor) -> bool:
    """Whether the parameter is a matrix inside a block, which Muon updates."""
    return parameter.ndim == 2 and name.startswith(("blocks.", "encoder.block.", "encoder.blocks."))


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


def select_trainable(model: FreeTransformer, options: ModuleOptions, seed: int) -> None:
    """Adds LoRA's adapters, and freezes what is not to train. A frozen first half gets no adapters."""
    frozen_blocks = model.config.first_half_layers if options.freeze_first_half else 0
    add_adapters(model, options.lora_rank, options.lora_alpha, seed, frozen_blocks)
    if options.freeze_first_half:
        model.embedding.requires_grad_(False)  # and so a head that is tied to it
        model.blocks[:frozen_blocks].requires_grad_(False)
    if options.lora_embeddings:
        for part in filter(None, (model.embedding, model.head)):
            part.requires_grad_(True)


@torch.no_grad()
def refuse_untrained_marker(model: FreeTransformer, corpus: "Corpus", lora: bool) -> None:
    """Refuses a frozen head that has never learnt an end marker. All ranks call this.

    Such a head gives equal rows equal logits, whatever the blocks learn.
    """
    head = _head_weight(model)
    if head.requires_grad:
        return
    rows = gather(head).float()
    spread = _distances(rows, rows.mean(0)).median()
    for marker in _end_markers(model, corpus):
        if _distances(rows, rows[marker]).kthvalue(2).values < UNTRAINED_DISTANCE * spread:
            cure = "train.lora_embeddings=true" if lora else "train.freeze_first_half=false"
            name = corpus.tokenizer.id_to_token(marker)
            raise SharedError(
                f"the starting model has never learnt the end marker {name!r}, and its head is frozen, so "
                f"its answers would not end. Give {cure} to train the head, or start from a chat model."
            )


def _head_weight(model: FreeTransformer) -> Tensor:
    """The matrix with a row for each token's logit."""
    table = model.embedding.A if isinstance(model.embedding, FEDEmbedding) else model.embedding
    return (model.head or table).weight


def _distances(rows: Tensor, row: Tensor) -> Tensor:
    return torch.cdist(rows, row[None], compute_mode="donot_use_mm_for_euclid_dist")[:, 0]


def _end_markers(model: FreeTransformer, corpus: "Corpus") -> set[int]:
    """The end markers that training scores. A model may list more, which its template never writes."""
    if corpus.chat is None:
        return {model.config.eos_id} - {None}  # type: ignore[return-value]
    ids, scored = corpus.chat.encode(_EXCHANGE)[:2]
    return {i for i, counts in zip(ids, scored, strict=True) if counts and i in corpus.chat.end_ids}


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon, with an AdamW that keeps the groups whose `muon` is false.

    The others hold 2-D parameters, sharded or not. Their updates have the RMS of AdamW's, so rates compare.
    torch.optim.Muon computes in bf16, which is many times slower on most CPUs, one matrix at a time.
    """

    def __init__(self, adamw: torch.optim.AdamW, momentum: float) -> None:
        super().__init__(adamw.param_groups, adamw.defaults | {"momentum": momentum})
        self.adamw = adamw

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        # Each time, since loading a state replaces both.
        self.adamw.param_groups = [group for group in self.param_groups if not group["muon"]]
        self.adamw.state = self.state
        self.adamw.step()
        _, ranks = rank_and_size()
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if group["muon"] and parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for shape, parameters in by_shape.items():
                size = max(1, STACK_ELEMENTS // shape.numel() // ranks) * ranks
                for start in range(0, len(parameters), size):
                    self._update(parameters[start : start + size], group)
        return loss

    @torch.no_grad()
    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """Steps parameters of one shape. Each rank orthogonalises its share of them, for all."""
        (rank, ranks), mine = rank_and_size(), []
        for index, parameter in enumerate(parameters):
            assert parameter.grad is not None
            if not (state := self.state[parameter]):
                state["momentum"] = torch.zeros_like(parameter)
            state["momentum"].lerp_(parameter.grad, 1 - group["momentum"])
            nesterov = gather(parameter.grad.lerp(state["momentum"], group["momentum"]))
            if index % ranks == rank:
                mine.append(nesterov)
        updates: Any = orthogonalise(torch.stack(mine)) if mine else []
        scale = 0.2 * max(nesterov.shape) ** 0.5
        for index, parameter in enumerate(parameters):
            update = updates[index // ranks] if index % ranks == rank else torch.empty_like(nesterov)
            if ranks > 1:
                dist.broadcast(update := update.contiguous(), src=index % ranks)
            local(parameter).mul_(1 - group["lr"] * group["weight_decay"])
            local(parameter).add_(local(shard_like(update, parameter)), alpha=-group["lr"] * scale)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Matrices (n, rows, columns) with the same singular vectors, and singular values near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda:
        x = _iterate(x.bfloat16())
    else:
        x = _iterate_on_gram(x) if x.shape[2] > 1.5 * x.shape[1] else _iterate(x)
    return (x.mT if tall else x).to(matrices.dtype)


def _iterate(x: Tensor) -> Tensor:
    """The Newton-Schulz iteration, on wide matrices of norm 1."""
    a, b, c = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = matmul(x, x.mT)
        x = baddbmm(x, baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _iterate_on_gram(x: Tensor) -> Tensor:
    """`_iterate`, touching the wide matrix only twice. Squaring its condition number needs float32."""
    a, b, c = COEFFICIENTS
    gram, total = matmul(x, x.mT), x.new_empty(0)
    for remaining in reversed(range(ITERATIONS)):
        factor = baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        total = matmul(factor, total) if total.numel() else factor
        if remaining:
            gram = matmul(matmul(factor, gram), factor)
    return matmul(total, x)
