# @package _global_
# On text: one latent for every 16 tokens, which reaches all of them.
defaults:
  - override /model: free_tiny
data:
  vocab_size: 1024
  seq_len: 64
model:
  n_layers: 3
  latent_span: 16
  latent_residual: true
  latent_bits: 8
  latent_groups: 2
  free_bits: 0.4
train:
  steps: 600
  batch_size: 16
  final_kl_floor: 0.15
  val_every: 1000
  val_tokens: 16384
  checkpoint_every: 1000
  particles: 32
  particle_tokens: 8192
optimizer:
  lr: ${rate:0.012,{adamw:3e-3}}
  schedule: constant
  decay: 0.3
  final_lr: 0.02
