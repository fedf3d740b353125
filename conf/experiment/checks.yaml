# @package _global_
# Twelve check bits before their message. One latent for the whole sequence can choose the message first.
defaults:
  - override /model: free_tiny
  - override /data: synthetic
data:
  task: checks
  seq_len: 25
model:
  n_layers: 2
  latent_layer: 0
  latent_span: 0
  latent_residual: true
  latent_bits: 14
  latent_groups: 2
  free_bits: 1.0417  # 25 bits over 24 scored positions
train:
  # At first the checks get no latent, so it comes to hold the message, and not a copy of the checks.
  latent_delay: 12
  steps: 1800
  batch_size: 32
  val_every: 5000
  val_tokens: 12288
  checkpoint_every: 5000
  sample_tokens: 24
optimizer:
  weight_decay: 0  # with it, the latent's bits grow soft
  latent_lr: 0.003
  table_lr: 0.012
  schedule: constant
  decay: 0.3
  final_lr: 0.02
