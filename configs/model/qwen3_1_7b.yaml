path: Qwen/Qwen3-1.7B
shape_of: Qwen/Qwen3-1.7B
shape:
  model_type: qwen3
  vocab_size: 151936
  hidden_size: 2048
  intermediate_size: 6144
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 40960
  rms_norm_eps: 1.0e-6
  rope_parameters: {rope_type: default, rope_theta: 1000000.0}
  tie_word_embeddings: true
  bos_token_id: 151643
  eos_token_id: 151645
