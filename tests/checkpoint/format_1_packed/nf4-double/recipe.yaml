model:
  path: base
data:
  train: rows.jsonl
train:
  steps: 4
  batch_size: 2
  micro_batch_size: 1
  precision: fp32
optimizer:
  lr: 0.01
checkpoint:
  every: 2
device: cpu
output_dir: run
lora:
  rank: 2
