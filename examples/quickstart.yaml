# What `make train` runs: a small model learns Python's reference manual, byte by byte.
defaults:
  - override model: tiny
  - override swap: prefetch
  - override lr_schedule: cosine

data:
  train: builtin:pydoc
  seq_len: 48

train:
  steps: 420
  batch_size: 24
  micro_batch_size: 12
  compile: false

optimizer:
  lr: 3.0e-3
  betas: [0.9, 0.95]

lr_schedule:
  warmup_steps: 20
  final_ratio: 0.1
