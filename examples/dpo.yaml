# Teaches a chat model to prefer short, direct answers, with DPO. A quarter of the pairs are held out.
#   headrace examples/dpo.yaml
objective:
  name: dpo
  beta: 0.1

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: examples/preferences.jsonl
  eval_fraction: 0.25

train:
  batch_size: 8
  eval_every: 1

optimizer:
  lr: 1.0e-5
