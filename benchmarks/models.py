"""freetf and its peers at one shape, each as a module and a loss over ids (B, T + 1)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from freetf.lightning.parallel import compile_block, wrap_blocks
from freetf.model.config import FreeTransformerConfig
from freetf.model.transformer import FreeTransformer

Trainable = tuple[nn.Module, Callable[[Tensor], Tensor]]


def freetf(config: FreeTransformerConfig) -> Trainable:
    model = FreeTransformer(config)
    if model.device.type == "cuda":
        wrap_blocks(model, compiler=compile_block)
    return model, lambda ids: model(ids[:, :-1], targets=ids[:, 1:]).loss


def llama(config: FreeTransformerConfig) -> Trainable:
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.d_model,
            intermediate_size=config.d_ff,
            num_hidden_layers=config.n_layers,
            num_attention_heads=config.n_heads,
            num_key_value_heads=config.kv_heads,
            max_position_embeddings=config.max_seq_len,
            tie_word_embeddings=config.tie_embeddings,
            eos_token_id=None,
        )
    )
    return model, lambda ids: model(ids[:, :-1], labels=ids[:, :-1], use_cache=False).loss


def compiled_llama(config: FreeTransformerConfig) -> Trainable:
    model, loss = llama(config)
    # On a CPU this is only a rehearsal at toy size, and Inductor would take a minute over it.
    backend = "inductor" if next(model.parameters()).is_cuda else "eager"
    for layer in model.get_submodule("model.layers").children():
        layer.compile(backend=backend, dynamic=False)
    model.loss_function = torch.compile(model.loss_function, backend=backend, dynamic=False)  # type: ignore[arg-type,assignment]
    return model, loss


def x_transformers(config: FreeTransformerConfig) -> Trainable:
    from x_transformers.free_transformer import FreeTransformer as Peer

    model = Peer(
        num_tokens=config.vocab_size,
        dim=config.d_model,
        dec_head_depth=config.n_layers // 2,
        dec_tail_depth=config.n_layers - config.n_layers // 2,
        max_seq_len=config.max_seq_len,
        attn_dim_head=config.head_size,
        heads=config.n_heads,
        latent_bits=config.latent_bits,
        ff_glu=True,
        ff_swish=True,
        ff_mult=config.d_ff / config.d_model,
        attn_flash=True,
    )
    return model, model


def free_transformer(config: FreeTransformerConfig) -> Trainable:
    from free_transformer import FreeTransformer as Peer
    from free_transformer import ModelConfig, compute_vae_loss

    model = Peer(
        ModelConfig(
            vocab_size=config.vocab_size,
            hidden_dim=config.d_model,
            num_layers=config.n_layers,
            num_heads=config.n_heads,
            num_kv_heads=config.kv_heads,
            ffn_hidden_dim=config.d_ff,
            max_seq_len=config.max_seq_len,
            latent_dim=config.latent_bits,
            split_layer=config.n_layers // 2,
        )
    )

    def loss(ids: Tensor) -> Tensor:
        logits, bit_logits = model(ids[:, :-1], mode="training")
        return compute_vae_loss(logits, ids[:, 1:].contiguous(), bit_logits, config.latent_bits)[0]

    return model, loss
