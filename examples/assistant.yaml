# Turns a base model into one that answers and stops: LoRA on two weighted sources, with a borrowed chat template.
# The rows were written by a language model.
#   pip install '.[lora,mlflow]'
#   headrace examples/assistant.yaml output_dir=runs/assistant
#   headrace chat runs/assistant
defaults:
  - override lr_schedule: cosine

model:
  path: HuggingFaceTB/SmolLM2-135M

lora:
  rank: 16

data:
  train:
    - path: examples/crafts.csv
      columns: {prompt: question, completion: answer}
    - examples/chats.jsonl
  weights: [3, 1]
  eval_fraction: 0.15
  chat_template: HuggingFaceTB/SmolLM2-135M-Instruct

train:
  epochs: 5
  batch_size: 8
  eval_every: epoch
  early_stopping: 2

optimizer:
  lr: 1.0e-3

lr_schedule:
  warmup_ratio: 0.1

checkpoint:
  best: true

report:
  to: [mlflow]
  prompts:
    - What is a hammer?
    - What does a baker do?
  max_new_tokens: 32
