# @package _global_
# The paper's 1.5B model. What the paper leaves open is as in Qwen2.5-1.5B.
defaults:
  - free_1_5b
model:
  vocab_size: 131072
  latent_init: plain
