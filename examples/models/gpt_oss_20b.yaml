# gpt-oss-20b with LoRA, over its MXFP4 weights as published. Needs about 20 GiB of RAM; add data.train.
model: gpt_oss_20b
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
