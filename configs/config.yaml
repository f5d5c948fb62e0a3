# The schema holds every key and its default. docs/configuration.md describes them.
defaults:
  - headrace_schema
  - model: null
  - swap: auto
  - schedule: looped
  - objective: sft
  - optimizer: adamw
  - lr_schedule: constant
  - _self_
