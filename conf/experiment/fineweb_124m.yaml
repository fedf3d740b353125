# @package _global_
# 2.5B tokens of FineWeb-Edu on one GPU, with tasks along the way. model.latent_bits=0 is its baseline.
# The optimizer's settings are usual ones for this size, and are not tuned.
defaults:
  - override /model: free_124m
  - override /data: fineweb_edu
data:
  max_tokens: 2_600_000_000
  vocab_size: 50304
train:
  tokens: 2.5e9
  batch_size: 256
  micro_batch_size: 32
  val_every: 500
  val_tokens: null
  checkpoint_every: 500
tasks:
  names: [hellaswag, arc_easy, piqa, lambada_openai]
  every: 2000
  limit: 1000
  batch_size: 32
