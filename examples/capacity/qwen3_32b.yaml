# Qwen3-32B in full, at about 4 bytes a parameter, with no clipping. For 128 GiB of RAM; add data.train.
model: qwen3_32b
optimizer:
  moments: 8bit
  weights: stochastic
train:
  batch_size: 8
  update: early
  clip_norm: null
swap:
  gpu_memory: 75GiB
