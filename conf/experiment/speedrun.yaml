# @package _global_
# The default model in under a minute.
defaults:
  - override /model: free_small
train:
  steps: 300
  val_every: 300
  checkpoint_every: 300
