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
  latent_span: 0
  latent_residual: true
  # Twice the message's bits: with no spare ones the encoder settles on a poor code.
  latent_bits: 24
  latent_groups: 6
  kl_floor: 0.1
train:
  steps: 1500
  batch_size: 32
  val_every: 1000
  val_tokens: 12288
  checkpoint_every: 1000
  sample_tokens: 24
optimizer:
  schedule: constant
  decay: 0.3
  final_lr: 0.02
