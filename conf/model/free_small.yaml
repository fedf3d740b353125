# @package _global_
# About 5M parameters: minutes on a laptop's CPU.
model:
  d_model: 256
  n_layers: 6
  n_heads: 4
  n_kv_heads: 2
  d_ff: 640
  embedding_rank: 128
  tie_embeddings: true
  latent_groups: 4
optimizer:
  name: muon
  lr: ${rate:5e-3,{adamw:6e-4}}
  momentum: 0.9
  schedule: constant
  decay: 0.6
  final_lr: 0.02
