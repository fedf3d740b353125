# @package _global_
# Tunes a chat model and its new latent with LoRA, within minutes on a CPU. See docs/fine-tuning.md.
defaults:
  - override /model: inherited
init_from: HuggingFaceTB/SmolLM2-135M-Instruct
model:
  latent_bits: 4
  latent_groups: 4
  latent_residual: true
  latent_focus: 8
  latent_look_ahead: 0
  free_bits: 0.1
data:
  seq_len: 96
  max_seq_len: 2048
train:
  steps: 300
  batch_size: 1
  val_every: 50
  val_tokens: 1024
  keep_checkpoints: 1
  sample_tokens: 0
  lora_rank: 8
  lora_alpha: 16
  freeze_first_half: true
  final_free_bits: 0.5
optimizer:
  lr: ${rate:2e-5,{lora:1e-3}}
  latent_lr: 2e-4
  table_lr: 3e-2
  schedule: constant
