# Qwen3-235B-A22B with LoRA, in four bits. With 128 GiB of RAM, 14 to 55 GiB stream from ./spill; add data.train.
defaults:
  - override model: qwen3_235b_a22b
model:
  quantize: mxfp4
lora:
  rank: 16
  merge: false  # the merged model would take 438 GiB of disk
optimizer:
  lr: 2.0e-4
data:
  seq_len: 2048
  pack: true
train:
  batch_size: 32
swap:
  gpu_memory: 24GiB
  disk: spill
