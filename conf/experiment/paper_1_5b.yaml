# @package _global_
# The paper's 1.5B model and its 47B tokens. docs/scaling.md says which settings are not the paper's.
defaults:
  - free_1_5b
  - override /model: paper_1_5b
data:
  vocab_size: 131072
train:
  tokens: 47e9
