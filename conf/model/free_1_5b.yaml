# @package _global_
# Qwen2.5-1.5B's shape, with the latent on top.
model:
  vocab_size: 151936
  d_model: 1536
  n_layers: 28
  n_heads: 12
  n_kv_heads: 2
  d_ff: 8960
  tie_embeddings: true
  qkv_bias: true
  norm_eps: 1e-6
  rope_theta: 1e6
