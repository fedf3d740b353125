# @package _global_
# Llama-3-8B's shape, with the latent on top.
model:
  vocab_size: 128256
  d_model: 4096
  n_layers: 32
  n_heads: 32
  n_kv_heads: 8
  d_ff: 14336
  rope_theta: 5e5
