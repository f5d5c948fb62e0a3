# Qwen3-14B in full, with 8-bit moments. For 128 GiB of RAM; add data.train.
model: qwen3_14b
optimizer:
  moments: 8bit
swap:
  gpu_memory: 24GiB
