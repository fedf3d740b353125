# A search over the learning rate and the KL budget: `wandb sweep examples/wandb_sweep.yaml`, then the
# `wandb agent` command that it prints. The agent adds each trial's values as --key=value.
method: bayes
run_cap: 20
metric:
  # Not val/nll, which charges a larger budget for KL that costs the model nothing. Trials that keep the data,
  # the tokenizer and data.seq_len are scored on the same text; `freetf runs runs/sweep` says which clearly differ.
  name: val/pf_nll
  goal: minimize
parameters:
  optimizer.lr:
    distribution: log_uniform_values
    min: 0.004
    max: 0.04
  model.free_bits:
    values: [0.125, 0.25, 0.5, 1.0]
command:
  - freetf
  - train
  - model=free_small
  - run_dir=runs/sweep/${oc.env:WANDB_RUN_ID}  # a folder for each trial, also if two draw the same values
  - ${args}
