"""Activation checkpointing, compilation and sharding, applied to a plain model in that order."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

from freetf.distributed import TIMEOUT, rank_and_size
from freetf.errors import UserError
from freetf.model.layers import Block
from freetf.model.transformer import FreeTransformer


def wrap_blocks(
    model: FreeTransformer, recompute: bool = False, compiler: Callable[[Callable], Callable] | None = None
) -> None:
    """Adds activation checkpointing and compilation in place, on any device. Parameters keep their names."""
    if recompute or compiler:
        # Blocks are passed as an argument, so that all of a kind share one compiled graph.
        plain, recomputed = (compiler(run) if compiler else run for run in (_plain, _recomputed))
        for block in _blocks(model):
            block.forward = partial(_forward, plain, recomputed if recompute else plain, block)  # type: ignore[method-assign]
        model.fuse_loss = compiler is compile_block


def compile_block(function: Callable, backend: str | Callable = "inductor") -> Callable:
    """torch.compile, with the settings that suit a model's blocks."""
    compiled = torch.compile(function, backend=backend, dynamic=False)

    def run(*args: Any, **kwargs: Any) -> Tensor:
        # Three kinds of block, with and without masks and at two batch sizes, pass the default limit of 8.
        # DDP already overlaps its reductions between the blocks, and need not split their graphs.
        with torch._dynamo.config.patch(recompile_limit=64, optimize_ddp=False):
            return compiled(*args, **kwargs)

    return run


def _blocks(model: FreeTransformer) -> list[Block]:
    return [module for module in model.modules() if isinstance(module, Block)]


def _plain(block: Block, *args: Any, **kwargs: Any) -> Tensor:
    return type(block).forward(block, *args, **kwargs)


def _recomputed(block: Block, *args: Any, **kwargs: Any) -> Tensor:
    return checkpoint(_plain, block, *args, use_reentrant=False, **kwargs)


def _forward(frozen: Callable, trained: Callable, block: Block, *args: Any, **kwargs: Any) -> Tensor:
    """Runs the block by `trained` if a gradient will pass through it, and otherwise by `frozen`."""
    if not torch.is_grad_enabled():  # validation and sampling stay eager: each shape would compile anew
        return _plain(block, *args, **kwargs)
    # A checkpoint with no backward pass saves nothing, and torch.compile fails on one.
    inputs = chain(args, kwargs.values(), block.parameters())
    run = trained if any(isinstance(x, Tensor) and x.requires_grad for x in inputs) else frozen
    return run(block, *args, **kwargs)


def data_mesh(mesh: DeviceMesh, nodes: int, within_node: bool) -> DeviceMesh:
    """The mesh to shard over, from ModelParallelStrategy's. With `within_node`, nodes are replicas."""
    if mesh["tensor_parallel"].size() > 1:
        raise UserError(
            "the model has no tensor parallelism: give ModelParallelStrategy tensor_parallel_size=1, "
            "and the number of all devices as data_parallel_size."
        )
    if within_node:
        shape = nodes, mesh.size() // nodes
        hybrid = init_device_mesh(mesh.device_type, shape, mesh_dim_names=("replicate", "shard"))
        for group in hybrid.get_all_groups():  # a new group does not inherit it, and NCCL's is 10 minutes
            group.set_timeout(TIMEOUT)
        return hybrid
    return mesh["data_parallel"]


def shard(owner: nn.Module, model: FreeTransformer, mesh: DeviceMesh, bf16: bool) -> None:
    """Applies FSDP2 to the model, block by block, and to the other layers of the module that owns it."""
    if loose := [name for name, _ in owner.named_parameters(recurse=False)]:
        raise UserError(f"FSDP cannot shard the module's own parameter {loose[0]}: put it into the model.")
    for tensor in owner.state_dict().values():
        if not tensor.is_meta:  # each rank may have drawn other weights, and unlike DDP, FSDP would keep them
            dist.broadcast(first := tensor.to(mesh.device_type), src=0)
            tensor.copy_(first)
    policy = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if bf16 else None,
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,  # the noise and RoPE's angles need float32
    )
    for module in (*_blocks(model), *owner.children()):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def materialise(model: FreeTransformer, device: torch.device, seed: int) -> None:
    """Gives a model on the meta device, sharded or not, its initial weights."""
    first: dict[int, str] = {}
    names = {
        name: first.setdefault(id(p), name) for name, p in model.named_parameters(remove_duplicate=False)
    }
    model.to_empty(device=device)
    for name, original in names.items():  # that has untied the parameters which two modules share
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(original))
    model.initialise(seed, assign)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if rank_and_size()[1] > 1:
        dist.all_reduce(tensor)
    return tensor


def assign(parameter: Tensor, whole: Tensor) -> None:
    """Copies this rank's part of `whole`, which every rank holds, into the parameter."""
    parameter.copy_(shard_like(whole, parameter))


def shard_like(whole: Tensor, like: Tensor) -> Tensor:
    """This rank's shard of `whole`, laid out as `like` is; all of it if `like` is not sharded."""
    if not isinstance(like, DTensor):
        return whole
    return distribute_tensor(whole.to(like.device), like.device_mesh, like.placements, src_data_rank=None)


def gather(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be sharded. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
