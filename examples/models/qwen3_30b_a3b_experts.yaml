# Qwen3-30B-A3B with LoRA on its experts too. Needs about 65 GiB of RAM; add data.train.
model: qwen3_30b_a3b
lora:
  rank: 16
  experts: true
optimizer:
  lr: 2.0e-4
data:
  seq_len: 2048
  pack: true
train:
  batch_size: 16
swap:
  gpu_memory: 24GiB
