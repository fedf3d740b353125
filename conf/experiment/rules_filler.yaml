# @package _global_
# The hidden rules, with four random letters before the result.
defaults:
  - rules
data:
  task: rules_filler
  seq_len: 17
model:
  free_bits: 0.51
train:
  # The filler gets no latent until late, so that the three bits go to the rule.
  latent_delay: 10
  latent_delay_steps: 1500
  sample_tokens: 10
