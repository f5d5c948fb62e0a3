# What `make train` runs: a small model learns Python's reference manual, byte by byte.
defaults:
  - override model: tiny
  - override lr_schedule: cosine

data:
  train: builtin:pydoc
  seq_len: 96

train:
  steps: 250
  batch_size: 16
  micro_batch_size: 8
  compile: false

optimizer:
  lr: 5.0e-3
  betas: [0.9, 0.95]

lr_schedule:
  warmup_steps: 20
  final_ratio: 0.1
