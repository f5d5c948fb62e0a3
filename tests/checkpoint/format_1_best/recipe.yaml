model:
  shape:
    model_type: llama
    vocab_size: 16
    hidden_size: 8
    intermediate_size: 16
    num_hidden_layers: 2
    num_attention_heads: 2
    num_key_value_heads: 2
    tie_word_embeddings: true
data:
  train: rows.jsonl
  eval: held.jsonl
train:
  steps: 4
  batch_size: 2
  micro_batch_size: 1
  precision: fp32
  eval_every: 1
optimizer:
  lr: 0.2
checkpoint:
  every: 1
  keep: 1
  best: true
device: cpu
output_dir: run
