# @package _global_
# What init_from selects: the starting model decides every size.
optimizer:
  lr: 1e-4
