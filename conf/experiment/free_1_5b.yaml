# @package _global_
# 47B tokens of FineWeb-Edu on Qwen2.5-1.5B's shape, for one node or more of 80 GB GPUs.
# The optimizer's settings are usual ones for this size, and are not tuned.
defaults:
  - override /model: free_1_5b
  - override /data: fineweb_edu
  - override /trainer: ddp
data:
  hub_config: sample-100BT
  max_tokens: 48_000_000_000
  seq_len: 2048
  tokenizer: bpe
  vocab_size: 151936
train:
  steps: 45000
  batch_size: 512
  micro_batch_size: 4
  val_every: 1000
  val_tokens: null
  checkpoint_every: 500
optimizer:
  lr: 4e-4
  warmup: 0.02
