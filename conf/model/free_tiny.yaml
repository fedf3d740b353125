# @package _global_
# For tests and the synthetic task.
model:
  d_model: 64
  n_layers: 4
  n_heads: 4
  d_ff: 176
  latent_groups: 4
optimizer:
  name: muon
  lr: ${rate:6e-3,{adamw:3e-3}}
