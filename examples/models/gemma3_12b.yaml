# Gemma 3 12B with LoRA. Needs about 35 GiB of RAM; add data.train.
model: gemma3_12b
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
