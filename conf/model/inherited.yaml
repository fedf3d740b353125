# @package _global_
# What init_from selects: the starting model decides every size.
optimizer:
  lr: ${rate:1e-4,{lora:1e-3}}
  latent_lr: ${rate:null,{lora:1e-4}}  # only the adapters need the higher rate
