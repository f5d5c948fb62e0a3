# A small Llama over bytes, with random weights. It needs no download.
shape:
  model_type: llama
  vocab_size: 257
  hidden_size: 96
  intermediate_size: 256
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 4
  max_position_embeddings: 2048
  tie_word_embeddings: false
  bos_token_id: null
  eos_token_id: 256
