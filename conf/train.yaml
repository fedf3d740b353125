# The keys and their defaults are in freetf/config/schema.py; `freetf train --help` lists them.
defaults:
  - train_schema
  - _self_
  - model: free_small
  - data: null  # so that a choice of stdlib can be told from none
  - optimizer: null
  - trainer: auto
  - logger: null  # a local wandb run
  - experiment: null
  - override hydra/job_logging: none

data:
  max_seq_len: 1024  # null if the user gives data.seq_len

hydra:
  sweep:
    dir: runs/sweep-logs/${now:%Y-%m-%d_%H-%M-%S}
