# @package _global_
# The paper's synthetic task.
defaults:
  - override /model: free_tiny
  - override /data: synthetic
model:
  free_bits: 1.0
train:
  steps: 900
  batch_size: 24
  val_every: 450
  val_tokens: null
  checkpoint_every: 450
optimizer:
  final_lr: 0.01
