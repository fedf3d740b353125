# @package _global_
# About 122M parameters: one GPU.
model:
  d_model: 768
  n_layers: 16
  n_heads: 12
  d_ff: 2048
  embedding_rank: 256
  tie_embeddings: true
  latent_groups: 2
optimizer:
  lr: 6e-4
