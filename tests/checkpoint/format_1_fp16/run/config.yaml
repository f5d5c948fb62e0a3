model:
  path: null
  init: null
  tokenizer: null
  shape:
    model_type: llama
    vocab_size: 16
    hidden_size: 8
    intermediate_size: 16
    num_hidden_layers: 2
    num_attention_heads: 2
    num_key_value_heads: 2
    tie_word_embeddings: true
  shape_of: null
  trust_remote_code: false
  router_loss: null
  kernels: true
  quantize: null
  revision: null
  config: {}
  add_tokens: []
lora:
  rank: null
  alpha: null
  dropout: 0.0
  targets: []
  merge: true
  experts: false
  train: []
  adapter: null
  dora: false
  rslora: false
data:
  train: rows.jsonl
  eval: null
  eval_fraction: null
  encoding: null
  separator: null
  columns: {}
  chat_template: null
  seq_len: 2048
  shuffle: true
  pack: false
  ignore: []
  weights: null
  max_rows: null
train:
  steps: 8
  epochs: null
  batch_size: 2
  micro_batch_size: 1
  seed: 0
  precision: fp16
  clip_norm: 1.0
  freeze: []
  update: late
  compile: false
  eval_every: null
  trace_step: null
  time_limit: 0s
  eval_first: true
  early_stopping: null
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  moments: fp32
  weights: exact
  muon_lr: null
  momentum: 0.95
  nesterov: true
  ns_steps: 5
  adjust_lr_fn: match_rms_adamw
lr_schedule:
  name: constant
  warmup_steps: 0
  final_ratio: 0.0
  warmup_ratio: null
swap:
  name: auto
  gpu_memory: null
  host_memory: null
  disk: null
schedule:
  name: looped
  owners: null
  head_owners: null
parallel:
  data: 1
  share_gpu: false
  timeout: 120.0
  numa_bind: null
checkpoint:
  every: null
  interval: 30min
  keep: 1
  retune: false
  best: false
device: cpu
output_dir: run
plugin_dir: null
objective:
  name: sft
  beta: null
  gamma: null
  loss: null
  label_smoothing: null
  sft_weight: null
  desirable_weight: null
  undesirable_weight: null
  center: null
  temperature: null
  reference: null
  teacher: null
  teacher_quantize: null
report:
  to: []
  project: null
  name: null
  prompts: []
  max_new_tokens: 64
  callbacks: []
