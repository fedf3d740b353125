# @package _global_
# The default run in a fifth of its steps, which is still enough to beat gzip.
defaults:
  - override /model: free_small
train:
  steps: 220
