# @package _global_
# The default model in about a quarter of its steps.
defaults:
  - override /model: free_small
train:
  steps: 300
  val_every: 300
  checkpoint_every: 300
