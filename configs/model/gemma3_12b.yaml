path: google/gemma-3-12b-it
shape_of: google/gemma-3-12b-it
shape:
  model_type: gemma3_text
  vocab_size: 262208
  hidden_size: 3840
  intermediate_size: 15360
  num_hidden_layers: 48
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 256
  query_pre_attn_scalar: 256
  sliding_window: 1024
  max_position_embeddings: 131072
  rms_norm_eps: 1.0e-6
  rope_parameters:
    full_attention: {rope_type: linear, rope_theta: 1000000.0, factor: 8.0}
    sliding_attention: {rope_type: default, rope_theta: 10000.0}
  tie_word_embeddings: true
  pad_token_id: 0
  bos_token_id: 2
  eos_token_id: 1
