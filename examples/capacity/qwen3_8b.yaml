# Qwen3-8B in full, with fp32 state and exact clipping. For 128 GiB of RAM; add data.train.
model: qwen3_8b
train:
  batch_size: 32
swap:
  gpu_memory: 24GiB
