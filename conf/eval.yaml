# The keys and their defaults are in freetf/config/schema.py; `freetf eval --help` lists them.
defaults:
  - eval_schema
  - _self_
  - data: null
