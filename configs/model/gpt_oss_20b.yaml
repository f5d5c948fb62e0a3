# A bf16 release, because openai/gpt-oss-20b is quantized (MXFP4) and Headrace refuses quantized weights.
path: unsloth/gpt-oss-20b-BF16
shape_of: unsloth/gpt-oss-20b-BF16
shape:
  model_type: gpt_oss
  vocab_size: 201088
  hidden_size: 2880
  intermediate_size: 2880
  num_local_experts: 32
  num_experts_per_tok: 4
  router_aux_loss_coef: 0.9
  num_hidden_layers: 24
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  attention_bias: true
  sliding_window: 128
  max_position_embeddings: 131072
  rms_norm_eps: 1.0e-5
  rope_parameters:
    rope_type: yarn
    rope_theta: 150000.0
    factor: 32.0
    beta_fast: 32.0
    beta_slow: 1.0
    truncate: false
    original_max_position_embeddings: 4096
  tie_word_embeddings: false
  pad_token_id: 200017
  bos_token_id: null
  eos_token_id: 200002
