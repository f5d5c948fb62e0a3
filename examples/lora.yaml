# Trains LoRA adapters on questions and answers. It writes adapter/ for peft, and the merged model/.
#   headrace examples/lora.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 16
  targets: [q_proj, k_proj, v_proj, o_proj]

data:
  train: examples/questions.csv
  columns:
    prompt: question
    completion: answer

train:
  epochs: 10
  batch_size: 6

optimizer:
  lr: 1.0e-3
