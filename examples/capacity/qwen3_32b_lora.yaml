# Qwen3-32B with LoRA. For 128 GiB of RAM; add data.train.
model: qwen3_32b
lora:
  rank: 16
optimizer:
  lr: 2.0e-4
train:
  batch_size: 8
swap:
  gpu_memory: 24GiB
