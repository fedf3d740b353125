# The keys and their defaults are in freetf/settings.py; `freetf train --help` lists them.
defaults:
  - train_schema
  - _self_
  - model: free_small
  - data: stdlib
  - optimizer: null
  - trainer: auto
  - logger: wandb
  - experiment: null
  - override hydra/job_logging: none

hydra:
  sweep:
    dir: runs/sweep-logs/${now:%Y-%m-%d_%H-%M-%S}
