# Qwen3.5-9B with LoRA. Needs about 30 GiB of RAM; add data.train.
model: qwen3_5_9b
lora:
  rank: 16
optimizer:
  lr: 2.0e-4
data:
  seq_len: 2048
  pack: true
train:
  batch_size: 16
swap:
  gpu_memory: 24GiB
