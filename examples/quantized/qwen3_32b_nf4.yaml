# Qwen3-32B with QLoRA: its bf16 checkpoint is packed to four bits as it loads. Needs about 30 GiB of RAM; add data.train.
defaults:
  - override model: qwen3_32b
model:
  quantize: nf4
lora:
  rank: 16
optimizer:
  lr: 2.0e-4
data:
  seq_len: 2048
  pack: true
train:
  batch_size: 8
swap:
  gpu_memory: 24GiB
