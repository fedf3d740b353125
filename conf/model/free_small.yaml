# @package _global_
# About 1.3M parameters: in minutes on a laptop's CPU, more tokens pay better than more parameters.
model:
  d_model: 128
  n_layers: 3
  n_heads: 4
  d_ff: 288
  embedding_rank: 128
  tie_embeddings: true
  qkv_bias: true
  look_back: 5
  rope_theta: 1000
  latent_bits: 8
  latent_groups: 2
  free_bits: 0.15
train:
  steps: 1100
  max_epochs: ${if_equal:${train.steps},1100,4}  # more passes would overfit
  val_every: 200
  checkpoint_every: 200
optimizer:
  name: muon
  lr: ${rate:0.015,{adamw:1e-3}}
  projection_lr_scale: 0.1
  momentum: 0.85
  beta1: 0.8
  beta2: 0.99
  weight_decay: 0.05
  schedule: constant
  warmup: 0.02
  decay: 0.8
  final_lr: 0.02
