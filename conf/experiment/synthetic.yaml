# @package _global_
# The paper's synthetic task.
defaults:
  - override /model: free_tiny
  - override /data: synthetic
model:
  free_bits: 1.0
train:
  steps: 1500
  batch_size: 32
  val_every: 500
  val_tokens: null
  checkpoint_every: 500
