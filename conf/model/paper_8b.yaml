# @package _global_
# The paper's 8B model, which has Llama-3-8B's structure.
defaults:
  - free_8b
model:
  vocab_size: 131072
  latent_init: plain
