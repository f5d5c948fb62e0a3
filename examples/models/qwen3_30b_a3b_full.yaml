# Qwen3-30B-A3B in full, at about 4 bytes a parameter, with no clipping. Needs about 110 GiB of RAM; add data.train.
model: qwen3_30b_a3b
optimizer:
  moments: 8bit
  weights: stochastic
data:
  seq_len: 2048
  pack: true
train:
  batch_size: 64
  update: early
  clip_norm: null
swap:
  gpu_memory: 75GiB
