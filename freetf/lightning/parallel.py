"""Activation checkpointing, compilation and sharding, applied to a plain model in that order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

from freetf.model.layers import Block
from freetf.model.transformer import FreeTransformer


def parallelise(
    model: FreeTransformer,
    *,
    recompute: bool = False,
    compiler: Callable[[Callable], Callable] | None = None,
    mesh: DeviceMesh | None = None,
    bf16: bool = False,
) -> None:
    """Changes the model in place, and keeps its parameters' names. It may be on the meta device."""
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    if recompute or compiler:
        # Blocks are passed as an argument, so that all of a kind share one compiled graph.
        run: Callable = _recomputed if recompute else Block.forward
        run = compiler(run) if compiler else run
        for block in blocks:
            block.forward = partial(_forward, run, block)  # type: ignore[method-assign]
        model.fuse_loss = compiler is compile_block
    if mesh is not None:
        policy = MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if bf16 else None,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,  # the noise and RoPE's angles need float32
        )
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)


def compile_block(function: Callable, backend: str | Callable = "inductor") -> Callable:
    # Three kinds of block, with and without masks and at two batch sizes, pass the default limit of 8.
    torch._dynamo.config.recompile_limit = 64
    # DDP already overlaps its reductions between the blocks, and need not split their graphs.
    torch._dynamo.config.optimize_ddp = False
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def _recomputed(block: Block, *args: Any) -> Tensor:
    return checkpoint(Block.forward, block, *args, use_reentrant=False)


def _forward(run: Callable, block: Block, *args: Any) -> Tensor:
    """Validation and sampling stay eager: each of their many shapes would compile anew."""
    return (run if torch.is_grad_enabled() else Block.forward)(block, *args)


def assign(parameter: Tensor, whole: Tensor) -> None:
    """Copies this rank's part of `whole`, which every rank holds, into the parameter."""
    parameter.copy_(shard_like(whole, parameter))


def shard_like(whole: Tensor, like: Tensor) -> Tensor:
    if not isinstance(like, DTensor):
        return whole
    return distribute_tensor(whole.to(like.device), like.device_mesh, like.placements, src_data_rank=None)


def gather(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
