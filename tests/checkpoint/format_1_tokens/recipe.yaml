model:
  path: base
  add_tokens: ["<|spare|>", "<|grown|>"]
lora:
  adapter: first
  train: [model.norm]
data:
  train: rows.jsonl
train:
  steps: 4
  batch_size: 2
  micro_batch_size: 1
  precision: fp32
optimizer:
  lr: 0.05
checkpoint:
  every: 2
device: cpu
output_dir: run
