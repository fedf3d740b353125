"""The memory that training will take on each device, without allocating any."""

from dataclasses import replace

import torch

from freetf.lightning.optimizers import choose_trained, is_hidden_matrix
from freetf.model.config import FreeTransformerConfig
from freetf.model.latent import CPU_TILE, GPU_TILE
from freetf.model.ops import attention as short_attention
from freetf.model.ops.cross_entropy import chunk_tokens
from freetf.model.transformer import FreeTransformer
from freetf.settings import RunConfig


def estimate_memory(
    config: FreeTransformerConfig, settings: RunConfig, devices: int, nodes: int, gpu: bool
) -> dict[str, float]:
    """Bytes of tensors at the peak of a step, by kind. The runtime and the allocator's slack come on top."""
    c, trainer, train = config, settings.trainer, settings.train
    with torch.device("meta"):  # four blocks have every kind, and a million would take an hour
        model = FreeTransformer(replace(c, n_layers=min(c.n_layers, 4)))
    choose_trained(model, train.freeze_first_half, train.lora_rank, train.lora_alpha, settings.seed)
    named = dict(model.named_parameters())
    sizes = {name: p.numel() * _copies(name, c.n_layers) for name, p in named.items()}
    total = sum(sizes.values())
    trained = sum(sizes[name] for name, p in named.items() if p.requires_grad)
    hidden = sum(sizes[name] for name, p in named.items() if p.requires_grad and is_hidden_matrix(name, p))
    blocks = c.n_layers + bool(c.latent_bits)
    block = sum(p.numel() for p in model.blocks[0].parameters())
    table = model.table.weight.numel() if c.latent_bits else 0

    bf16 = trainer.precision == "bf16" or (gpu and trainer.precision == "auto")
    size = 2 if bf16 else 4
    sharded = trainer.strategy == "fsdp"
    shards = (devices if trainer.shard_within_node else devices * nodes) if sharded else 1
    share = -(-train.batch_size // (devices * nodes))
    rows = min(train.micro_batch_size, share) if isinstance(train.micro_batch_size, int) else share
    tokens, accumulates = rows * settings.data.seq_len, rows < share

    width, kv_width = c.n_heads * c.head_size, c.kv_heads * c.head_size
    per_block = size * tokens * (4 * c.d_model + 2 * width + 3 * kv_width + 3 * c.d_ff)
    if not (gpu or bf16) and settings.data.seq_len in short_attention.LENGTHS:  # it keeps its weights
        per_block += size * tokens * c.n_heads * (settings.data.seq_len + short_attention.BLOCK) // 2
    if trainer.activation_checkpointing:
        activations = blocks * size * tokens * c.d_model + per_block
    else:
        activations = (blocks - train.freeze_first_half * (c.n_layers // 2)) * per_block
    if sharded:  # the whole root, the block in use and the next
        copies = size * (total - blocks * block + 2 * block)
    else:  # autocast's, which the backward pass reads
        copies = bf16 * 2 * block * (1 if trainer.activation_checkpointing else blocks)

    head = c.vocab_size * (c.embedding_rank if c.embedding_rank and c.tie_embeddings else c.d_model)
    logits = min(tokens, chunk_tokens(c.vocab_size, gpu)) * c.vocab_size
    tile_tokens, tile_rows = GPU_TILE if gpu else CPU_TILE
    scores = min(tokens, tile_tokens) * min(table // c.d_model, tile_rows * c.latent_groups)
    scratch = max(2 * size * logits + (4 + 2 * bf16) * head, 8 * head, 2 * size * scores + 4 * table)

    # Unless they are kept between micro-batches, gradients appear only as the activations are freed.
    gradients = 4 * trained / (1 if accumulates else shards)
    kept = accumulates or (devices * nodes > 1 and not sharded)
    return {
        "weights": 4 * total / shards + copies,
        "gradients": gradients if kept else max(0, gradients - activations - copies),
        "optimizer": (8 * trained - 4 * hidden * (settings.optimizer.name == "muon")) / shards,
        "activations": activations,
        "scratch": scratch,
    }


def _copies(name: str, layers: int) -> int:
    """For how many of a model's parameters this one of its four-block twin stands."""
    if layers > 4 and name.startswith("blocks.0."):
        return layers // 2 - 1
    return layers - layers // 2 - 1 if layers > 4 and name.startswith("blocks.3.") else 1
