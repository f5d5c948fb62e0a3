path: Qwen/Qwen3-235B-A22B
shape_of: Qwen/Qwen3-235B-A22B
shape:
  model_type: qwen3_moe
  vocab_size: 151936
  hidden_size: 4096
  intermediate_size: 12288
  moe_intermediate_size: 1536
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: true
  router_aux_loss_coef: 0.001
  num_hidden_layers: 94
  num_attention_heads: 64
  num_key_value_heads: 4
  head_dim: 128
  max_position_embeddings: 40960
  rms_norm_eps: 1.0e-6
  rope_parameters: {rope_type: default, rope_theta: 1000000.0}
  tie_word_embeddings: false
  bos_token_id: 151643
  eos_token_id: 151645
