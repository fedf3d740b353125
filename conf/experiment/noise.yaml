# @package _global_
# The paper's task and model at 1 bit. A rising floor takes back the bits that the encoder would waste.
defaults:
  - override /model: free_tiny
  - override /data: synthetic
model:
  n_layers: 2
  free_bits: 1.0
  kl_floor: 0.1
train:
  steps: 900
  batch_size: 16
  final_kl_floor: 0.8
  val_every: 1000
  checkpoint_every: 1000
optimizer:
  lr: ${rate:0.012,{adamw:1e-3}}
  schedule: constant
  decay: 0.3
  final_lr: 0.02
