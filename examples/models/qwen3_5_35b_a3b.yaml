# Qwen3.5-35B-A3B with LoRA. Needs about 70 GiB of RAM; add data.train.
model: qwen3_5_35b_a3b
lora:
  rank: 16
optimizer:
  lr: 2.0e-4
data:
  seq_len: 2048
  pack: true
train:
  batch_size: 32
swap:
  gpu_memory: 24GiB
