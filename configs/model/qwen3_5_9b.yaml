path: Qwen/Qwen3.5-9B
shape_of: Qwen/Qwen3.5-9B
shape:
  model_type: qwen3_5_text
  vocab_size: 248320
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 32
  num_attention_heads: 16
  num_key_value_heads: 4
  head_dim: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  linear_conv_kernel_dim: 4
  max_position_embeddings: 262144
  rms_norm_eps: 1.0e-6
  rope_parameters:
    rope_type: default
    rope_theta: 10000000.0
    partial_rotary_factor: 0.25
    mrope_section: [11, 11, 10]
    mrope_interleaved: true
  tie_word_embeddings: false
  bos_token_id: null
  eos_token_id: 248044
