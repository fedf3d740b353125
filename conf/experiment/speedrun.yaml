# @package _global_
# Close to the default run's likelihood in under half its time: a smaller model, smaller steps, and fewer wasted bits.
defaults:
  - override /model: free_small
model:
  d_model: 128
  n_layers: 3
  d_ff: 352
  embedding_rank: null
  latent_bits: 8
  latent_groups: 2
  free_bits: 0.2
train:
  steps: 660
  batch_size: 4
  val_every: 220
  checkpoint_every: 220
optimizer:
  lr: ${rate:0.01,{adamw:1e-3}}
