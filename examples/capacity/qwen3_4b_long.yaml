# Qwen3-4B on one sequence of 65,536 tokens a step. For 128 GiB of RAM; add data.train.
model: qwen3_4b
data:
  seq_len: 65536
train:
  batch_size: 1
swap:
  gpu_memory: 24GiB
