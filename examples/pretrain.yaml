# Trains Qwen3-1.7B's shape from random weights, on packed documents. Only the tokenizer is downloaded.
#   torchrun --nproc-per-node 8 -m framework examples/pretrain.yaml data.train=corpus/
defaults:
  - override model: qwen3_1_7b
  - override lr_schedule: cosine

model:
  init: random

data:
  seq_len: 2048
  pack: true
  eval_fraction: 0.001

train:
  steps: 20000
  batch_size: 256
  eval_every: 500

optimizer:
  lr: 4.0e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1

lr_schedule:
  warmup_steps: 500
  final_ratio: 0.1
