# @package _global_
# The default model in about a quarter of its steps.
defaults:
  - override /model: free_small
train:
  steps: 280
  val_every: 280
  checkpoint_every: 280
