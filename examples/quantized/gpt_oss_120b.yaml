# gpt-oss-120b with LoRA, over its MXFP4 weights as published. Needs about 75 GiB of RAM; add data.train.
model: gpt_oss_120b
lora:
  rank: 16
  merge: false  # the merged model would take 218 GiB of disk
optimizer:
  lr: 2.0e-4
data:
  seq_len: 2048
  pack: true
train:
  batch_size: 32
swap:
  gpu_memory: 24GiB
