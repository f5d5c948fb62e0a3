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
train:
  steps: 8
  batch_size: 2
  micro_batch_size: 1
  precision: fp16
optimizer:
  lr: 0.01
checkpoint:
  keep: 1
device: cpu
output_dir: run
