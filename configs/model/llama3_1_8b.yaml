path: meta-llama/Llama-3.1-8B
shape_of: meta-llama/Llama-3.1-8B
shape:
  model_type: llama
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 131072
  rms_norm_eps: 1.0e-5
  rope_parameters:
    rope_type: llama3
    rope_theta: 500000.0
    factor: 8.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192
  tie_word_embeddings: false
  bos_token_id: 128000
  eos_token_id: 128001
