# A swap policy and a schedule from plugins.py, beside this file.
#   torchrun --nproc-per-node 2 -m framework examples/custom_policy.yaml
model: tiny

swap:
  _target_: plugins.keep_last
  blocks: 1

schedule:
  _target_: plugins.in_rounds
  size: 2

data:
  train: builtin:pydoc
  seq_len: 64

train:
  steps: 50
  batch_size: 16
  micro_batch_size: 4
  compile: false

optimizer:
  lr: 3.0e-3
