# @package _global_
# The hidden rules, with four random letters before the result.
defaults:
  - rules
data:
  task: rules_filler
  seq_len: 17
train:
  sample_tokens: 10
