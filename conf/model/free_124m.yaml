# @package _global_
# GPT-2 small's depth and width: a decoder of 124M parameters with a vocabulary of 50,304.
model:
  d_model: 768
  n_layers: 12
  n_heads: 12
  d_ff: 2048
  tie_embeddings: true
  latent_groups: 2
optimizer:
  lr: 6e-4
