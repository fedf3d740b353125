# @package _global_
# Six digits, and the result of one of eight hidden rules. One latent of three bits can name the rule.
defaults:
  - override /model: free_tiny
  - override /data: synthetic
data:
  task: rules
  seq_len: 13
model:
  n_layers: 2
  d_ff: 96
  qkv_bias: true
  qk_norm: true
  rope_theta: 30
  latent_focus: 0
  latent_span: 0
  latent_residual: true
  latent_bits: 3
  latent_groups: 1
  free_bits: 0.65
  # A floor that falls: the decoder learns the rules first, and the latent then comes to name them.
  kl_floor: 0.7
train:
  final_kl_floor: 0
  steps: 2000
  batch_size: 64
  val_every: 5000
  val_tokens: 3072
  checkpoint_every: 5000
  sample_tokens: 6
optimizer:
  lr: ${rate:0.016,{adamw:3e-3}}
  momentum: 0.9
  schedule: constant
  decay: 0.3
  final_lr: 0.02
