"""Refusing a batch that cannot fit. On a CPU it would raise no error: Linux lends memory, and then kills."""

from freetf.memory import device_memory
from freetf.model.precision import compute_dtype
from freetf.model.transformer import FreeTransformer


def require_room(
    model: FreeTransformer, read: int = 0, cached: int = 0, logits: int = 0, masked: int = 0
) -> None:
    """Raises MemoryError if a pass surely exceeds the device. Each count is of positions, over all rows.

    The pass `read`s so many at once, keeps `cached` ones' keys and values, and makes `logits` for some.
    If it has a mask, `masked` is the length of a row.
    """
    c, size = model.config, compute_dtype(model.norm.weight).itemsize
    needed = (
        read * size * 2 * (c.d_model + c.d_ff)
        + cached * size * 2 * c.n_layers * c.kv_heads * c.head_size
        + max(read, cached) * 16 * c.latent_bits  # the noise is made from two int64 tensors
        + read * masked * (1 + size)  # as booleans, and as the numbers that attention adds
        + logits * 8 * c.vocab_size
    )
    if needed > (memory := device_memory(model.device.type)):
        raise MemoryError(
            f"one batch needs over {needed / 1e9:,.0f} GB, and there are {memory / 1e9:,.0f} GB"
        )
