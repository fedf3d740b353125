"""Muon: momentum whose singular values are brought near 1.

torch.optim.Muon computes in bf16, which is many times slower on most CPUs, one matrix at a time.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from freetf.lightning.parallel import gather, local, shard_like
from freetf.model.ops import baddbmm, matmul
from freetf.ranks import rank_and_size

COEFFICIENTS, ITERATIONS = (3.4445, -4.775, 2.0315), 5  # of the Newton-Schulz polynomial, as in torch
STACK_ELEMENTS = 2**27  # bounds the scratch memory


def orthogonalise(matrices: Tensor) -> Tensor:
    """(n, rows, columns) with the same singular vectors, and singular values near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda:
        x = _iterate(x.bfloat16())
    else:
        x = _iterate_on_gram(x) if x.shape[2] > 1.5 * x.shape[1] else _iterate(x)
    return (x.mT if tall else x).to(matrices.dtype)


def _iterate(x: Tensor) -> Tensor:
    a, b, c = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = matmul(x, x.mT)
        x = baddbmm(x, baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _iterate_on_gram(x: Tensor) -> Tensor:
    """The same, touching the wide matrix only twice. Squaring its condition number needs float32."""
    a, b, c = COEFFICIENTS
    gram, total = matmul(x, x.mT), x.new_empty(0)
    for remaining in reversed(range(ITERATIONS)):
        factor = baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        total = matmul(factor, total) if total.numel() else factor
        if remaining:
            gram = matmul(matmul(factor, gram), factor)
    return matmul(total, x)


class MuonWithAdamW(torch.optim.Optimizer):
    """Takes over an AdamW, and leaves it the groups whose `muon` is false.

    The others hold 2-D parameters, sharded or not. Their updates have the RMS of AdamW's, so rates compare.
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
