# @package _global_
# The paper's task, with one latent for the whole sequence, which comes to hold the run's position.
defaults:
  - override /model: free_tiny
  - override /data: synthetic
model:
  n_layers: 2
  latent_span: 0
  latent_residual: true
  latent_bits: 8
  latent_groups: 2
  free_bits: 0.1016
train:
  steps: 1200
  batch_size: 16
  final_kl_floor: 0.2  # with a floor from the start, the latent wakes late or never
  val_every: 2000
  checkpoint_every: 2000
optimizer:
  lr: ${rate:0.012,{adamw:3e-3}}
  schedule: constant
  decay: 0.3
  final_lr: 0.02
