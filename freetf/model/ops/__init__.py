"""The model's operations. Each is a plain formula, or a faster kernel where one suits the device.

Callers never know which runs. No kernel changes a tensor that it was given, and under torch.compile and
torch.func only the plain formulas run.
"""

from freetf.model.ops.attention import attend, segment_mask
from freetf.model.ops.cross_entropy import linear_cross_entropy
from freetf.model.ops.decoding import prepare_for_decoding
from freetf.model.ops.pointwise import Rotation, rms_norm, split_heads, swiglu
from freetf.model.ops.products import baddbmm, linear, matmul

__all__ = [
    "Rotation", "attend", "baddbmm", "linear", "linear_cross_entropy", "matmul", "prepare_for_decoding",
    "rms_norm", "segment_mask", "split_heads", "swiglu",
]  # fmt: skip
