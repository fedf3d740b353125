# @package _global_
# 200B tokens of FineWeb-Edu on Llama-3-8B's shape, for many nodes of eight 80 GB GPUs.
# The optimizer's settings are usual ones for this size, and are not tuned.
defaults:
  - override /model: free_8b
  - override /data: fineweb_edu
  - override /trainer: fsdp
data:
  hub_config: sample-350BT
  max_tokens: 202_000_000_000
  seq_len: 4096
  tokenizer: bpe
  vocab_size: 128256
train:
  steps: 48000
  batch_size: 1024
  micro_batch_size: 2
  val_every: 1000
  val_tokens: null
  checkpoint_every: 500
optimizer:
  warmup: 0.02
trainer:
  activation_checkpointing: true
