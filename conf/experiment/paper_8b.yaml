# @package _global_
# The paper's 8B model and its 200B tokens. docs/scaling.md says which settings are not the paper's.
defaults:
  - free_8b
  - override /model: paper_8b
data:
  vocab_size: 131072
train:
  tokens: 200e9
