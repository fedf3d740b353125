# @package _global_
# Finds four kinds of answer in your conversations, by tuning a chat model with LoRA. See docs/modes.md.
defaults:
  - override /model: inherited
init_from: HuggingFaceTB/SmolLM2-135M-Instruct
model:
  latent_posterior: exact
  latent_bits: 2
  latent_layer: 0.8  # every code runs the blocks from here on
data:
  seq_len: 512
  max_seq_len: 2048
train:
  tokens: 80000  # not steps, so that a longer window takes no more time
  batch_size: 1
  val_every: 200
  val_tokens: 4096
  keep_checkpoints: 1
  sample_tokens: 0
  lora_rank: 8
  lora_alpha: 16
  freeze_first_half: true
  codes_first: 0.6
optimizer:
  lr: ${rate:2e-5,{lora:2e-3}}
  table_lr: 1.5e-2
  schedule: constant
