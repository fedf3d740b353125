# @package _global_
# Wakes a latent in a pretrained decoder within minutes on a CPU. docs/fine-tuning.md explains the settings.
defaults:
  - override /model: inherited
init_from: HuggingFaceTB/SmolLM2-135M
model:
  latent_bits: 4
  latent_groups: 4
  latent_residual: true
  latent_focus: 6
  latent_look_ahead: 0
  free_bits: 0.02
data:
  seq_len: 64
  max_seq_len: 2048
train:
  steps: 180
  batch_size: 2
  val_every: 20
  val_tokens: 1024
  checkpoint_every: 100
  keep_checkpoints: 1
  sample_tokens: 16
  freeze_first_half: true
  final_free_bits: 0.5
optimizer:
  lr: ${rate:2e-5,{lora:1e-3}}
  latent_lr: 2e-4
  table_lr: 3e-2
  schedule: constant
