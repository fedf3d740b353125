"""Cross-entropy without a whole batch's logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from freetf.errors import UserError
from freetf.model.ops.attention import compiled
from freetf.model.ops.products import add_product, in_func_transform, matmul, use_cpu_kernels
from freetf.model.precision import compute_dtype, widen

IGNORE = -100

# Logits that exist at a time. Every chunk rereads the head, so it also has a least number of tokens.
CPU_LOGITS, GPU_LOGITS, MIN_TOKENS = 2**20, 2**29, 128


def chunk_tokens(vocab_size: int, cuda: bool) -> int:
    return max(1, (GPU_LOGITS if cuda else CPU_LOGITS) // vocab_size // MIN_TOKENS) * MIN_TOKENS


def linear_cross_entropy(
    features: Tensor, weight: Tensor, targets: Tensor, fuse: bool, z_loss: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Cross-entropy of `features @ weight.T` in nats: its sum, and each target's (with no gradient).

    features is (..., d), weight (vocab, d), and targets (...), with IGNORE for none. `fuse` compiles the
    softmax. torch's own chunked version is newer than the oldest torch that we support. The sum, and only
    the sum, also has `z_loss` times the square of each scored position's log-sum-exp.
    """
    flat = features.flatten(0, -2).to(compute_dtype(features))
    if in_func_transform():
        logits, wanted_ids = widen(flat @ weight.T), targets.flatten()
        each = F.cross_entropy(logits, wanted_ids, ignore_index=IGNORE, reduction="none")
        penalty = z_loss * (logits.logsumexp(-1).square() * (wanted_ids != IGNORE)).sum() if z_loss else 0
        return each.sum() + penalty, each.detach().view(targets.shape)
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in (flat, weight)]
    ids = targets.flatten()
    # On a CPU, prompts and padding skip the head. A GPU would have to stop to count them.
    if use_cpu_kernels(flat) and not fuse and 0 < len(kept := (ids != IGNORE).nonzero()[:, 0]) < len(ids):
        total, some = _LinearCrossEntropy.apply(flat[kept], weight, ids[kept], *wanted, fuse, z_loss)
        return total, some.new_zeros(len(ids)).index_copy_(0, kept, some).view(targets.shape)
    total, each = _LinearCrossEntropy.apply(flat, weight, ids, *wanted, fuse, z_loss)
    return total, each.view(targets.shape)


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        targets: Tensor,
        for_features: bool,
        for_weight: bool,
        fuse: bool,
        z_loss: float,
    ) -> tuple[Tensor, Tensor]:
        softmax = compiled(_softmax) if fuse and not torch.compiler.is_compiling() else _softmax
        head = weight.to(features.dtype)
        d_weight = torch.zeros_like(widen(weight.detach())) if for_weight else None
        size = chunk_tokens(len(weight), features.is_cuda)
        losses, penalties, d_features = [], [], []
        for x, y in zip(features.split(size), targets.split(size), strict=True):
            loss, penalty, d_logits = softmax(matmul(x, head.T), y, for_features or for_weight, z_loss)
            losses.append(loss)
            penalties.append(penalty)
            if for_features:
                d_features.append(matmul(d_logits, head))
            if d_weight is not None:
                add_product(d_weight, d_logits.T, x)
        ctx.save_for_backward(torch.cat(d_features) if for_features else None, d_weight)
        each = torch.cat(losses)
        ctx.mark_non_differentiable(each)
        return (each.sum() + sum(penalties) if z_loss else each.sum()), each

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UserError("create_graph=True would miss the loss's second derivative: use torch.func.")
        d_features, d_weight = (None if saved is None else saved * grad for saved in ctx.saved_tensors)
        return d_features, d_weight, None, None, None, None, None


def _softmax(logits: Tensor, targets: Tensor, differentiate: bool, z_loss: float) -> tuple[Tensor, Any, Any]:
    """Each row's cross-entropy, their z-loss, and on request the gradient of both. Uses up the logits."""
    scored, index = (targets != IGNORE).unsqueeze(1), targets.clamp(min=0).unsqueeze(1)
    narrow = logits.dtype == torch.bfloat16 and use_cpu_kernels(targets)
    if narrow and differentiate and not z_loss and scored.all():
        # Two passes in place of five. bf16 cannot hold 1 - p for a likely target, so the rest is summed.
        p = torch.softmax(logits, -1, out=logits)
        hit = widen(p.gather(1, index)).clamp(min=torch.finfo(p.dtype).tiny)
        rest = p.scatter_(1, index, 0).sum(1, keepdim=True)
        return (rest / hit).log1p().squeeze(1), None, p.scatter_(1, index, -rest)
    wide = widen(logits)
    chosen = wide.gather(1, index) if z_loss else None
    log_p = torch.log_softmax(wide, -1, out=wide) if use_cpu_kernels(logits) else torch.log_softmax(wide, -1)
    loss = torch.where(scored, -log_p.gather(1, index), 0).squeeze(1)
    # A logit minus its log-probability is the log-sum-exp, which so takes no pass of its own.
    log_z = None if chosen is None else torch.where(scored, chosen + loss.unsqueeze(1), 0)
    penalty = None if log_z is None else z_loss * log_z.square().sum()
    if not differentiate:
        return loss, penalty, None
    p = log_p.exp_() if log_z is None else log_p.exp_().mul_(1 + 2 * z_loss * log_z)
    if torch.compiler.is_compiling():  # a comparison fuses into one kernel; a scatter does not
        hit = torch.arange(logits.shape[1], device=logits.device) == index
        gradient = (p - hit.to(p.dtype)) * scored
    else:
        gradient = p.scatter_add_(1, index, -torch.ones_like(loss).unsqueeze(1)).mul_(scored)
    return loss, penalty, gradient.to(logits.dtype)
