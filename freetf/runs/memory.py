"""The memory that training will take on each device and host, estimated without allocating any."""

from dataclasses import replace

import torch

from freetf.config.schema import RunConfig
from freetf.lightning.optimizers import is_hidden_matrix, select_trainable
from freetf.model.config import FreeTransformerConfig
from freetf.model.latent import CPU_TILE, GPU_TILE
from freetf.model.ops import attention as short_attention
from freetf.model.ops.cross_entropy import chunk_tokens
from freetf.model.transformer import FreeTransformer, is_latent
from freetf.runs.precision import has_bf16_steps


def estimate_memory(
    config: FreeTransformerConfig, settings: RunConfig, devices: int, nodes: int, gpu: bool
) -> dict[str, float]:
    """Bytes of tensors at the peak of a step, by kind. The runtime and the allocator's slack come on top."""
    c, trainer, train = config, settings.trainer, settings.train
    model = _four_block_twin(c, settings)
    named = dict(model.named_parameters())
    sizes = {name: p.numel() * _copies(name, c) for name, p in named.items()}
    total = sum(sizes.values())
    trained = sum(sizes[name] for name, p in named.items() if p.requires_grad)
    hidden = sum(sizes[name] for name, p in named.items() if p.requires_grad and is_hidden_matrix(name, p))
    blocks = c.n_layers + (c.encoder_layers if c.has_encoder else 0)
    block = sum(p.numel() for p in model.blocks[0].parameters())
    table = model.table.weight.numel() if c.has_encoder else 0

    bf16 = trainer.precision == "bf16" or (gpu and trainer.precision == "auto")
    bf16 = bf16 or has_bf16_steps(settings, c, gpu)
    size = 2 if bf16 else 4
    sharded = trainer.strategy == "fsdp"
    shards = (devices if trainer.shard_within_node else devices * nodes) if sharded else 1
    share = -(-train.batch_size // (devices * nodes))
    rows = min(train.micro_batch_size, share) if isinstance(train.micro_batch_size, int) else share
    tokens, accumulates = rows * settings.data.seq_len, rows < share

    width, kv_width = c.n_heads * c.head_size, c.kv_heads * c.head_size
    per_block = size * tokens * (4 * c.d_model + 2 * width + 3 * kv_width + 3 * c.d_ff)
    if c.qk_norm:
        per_block += size * tokens * (width + kv_width)
    if not gpu and settings.data.seq_len in short_attention.LENGTHS:  # it keeps its weights
        per_block += size * tokens * c.n_heads * (settings.data.seq_len + short_attention.BLOCK) // 2
    if trainer.activation_checkpointing:
        activations = blocks * size * tokens * c.d_model + per_block
    else:
        activations = (blocks - (c.first_half_layers if train.freeze_first_half else 0)) * per_block
    if c.has_modes:  # every code passes through one block at a time, before the chosen one's pass
        waiting = 0 if train.freeze_first_half else activations * c.first_half_layers // blocks
        activations = max(activations, waiting + c.n_codes * per_block)
    if sharded:  # the whole root, the block in use and the next
        copies = size * (total - blocks * block + 2 * block)
    else:  # autocast's, which the backward pass reads
        copies = 2 * block * (1 if trainer.activation_checkpointing else blocks) if bf16 else 0

    head = c.vocab_size * (c.embedding_rank if c.embedding_rank and c.tie_embeddings else c.d_model)
    if not all(p.requires_grad for p in (model.head or model.embedding).parameters()):
        head = 0  # only its gradient takes scratch memory
    logits = min(tokens * max(1, c.n_codes), chunk_tokens(c.vocab_size, gpu)) * c.vocab_size
    tile_tokens, tile_rows = GPU_TILE if gpu else CPU_TILE
    scores = min(tokens, tile_tokens) * min(table // c.d_model, tile_rows * c.latent_groups)
    scratch = max(2 * size * logits + (6 if bf16 else 4) * head, 8 * head, 2 * size * scores + 4 * table)

    # Unless they are kept between micro-batches, gradients appear only as the activations are freed.
    gradients = 4 * trained / (1 if accumulates and not trainer.reduce_each_micro_batch else shards)
    kept = accumulates or (devices * nodes > 1 and not sharded)
    moments = 2 * trained - (hidden if settings.optimizer.name == "muon" else 0)
    return {
        "weights": 4 * total / shards + copies,
        "gradients": gradients if kept else max(0, gradients - activations - copies),
        "optimizer": 4 * moments / shards,
        "activations": activations,
        "scratch": scratch,
    }


def estimate_host_memory(
    config: FreeTransformerConfig, settings: RunConfig, devices: int, nodes: int, gpu: bool
) -> dict[str, float]:
    """Bytes of tensors that the ranks of a node together keep in its main memory, by purpose."""
    stored = latent = largest = 0  # numbers in a checkpoint, in the latent's parts, and in any one tensor
    for name, p in _four_block_twin(config, settings).named_parameters():
        moments = 1 if settings.optimizer.name == "muon" and is_hidden_matrix(name, p) else 2
        if p.requires_grad:
            stored += (1 + moments) * p.numel() * _copies(name, config)
        elif settings.train.lora_rank is None:  # LoRA's checkpoints leave the frozen weights out
            stored += p.numel() * _copies(name, config)
        if is_latent(name):
            latent += p.numel()
        largest = max(largest, p.numel())
    # A tensor as its file has it and in float32, beside the new latent that an import is given.
    loading = 2 * largest + (latent if settings.init_from else 0)
    found = {"loading weights": 4.0 * loading * devices, "saving": 4 * stored / nodes}
    if gpu:
        return found
    training = sum(estimate_memory(config, settings, devices, nodes, gpu).values())
    return {"training": devices * training} | found


def _four_block_twin(config: FreeTransformerConfig, settings: RunConfig) -> FreeTransformer:
    """The run's model on the meta device. Four blocks have every kind, and a thousand are slow to build."""
    if config.n_layers > 4:
        config = replace(config, n_layers=4, nope_layers=None, latent_layer=None)
    with torch.device("meta"):
        model = FreeTransformer(config)
    select_trainable(model, settings.train, settings.seed)
    return model


def _copies(name: str, config: FreeTransformerConfig) -> int:
    """For how many of a model's parameters this one of its four-block twin stands."""
    layers, first_half = config.n_layers, config.first_half_layers
    if layers > 4 and name.startswith("blocks.0."):
        return first_half - 1
    return layers - first_half - 1 if layers > 4 and name.startswith("blocks.3.") else 1
