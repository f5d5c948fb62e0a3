# Fine-tunes every weight of a chat model, with the loss on its replies.
#   headrace examples/chat.yaml output_dir=runs/mills
#   headrace chat runs/mills
defaults:
  - override lr_schedule: cosine

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: examples/chats.jsonl

train:
  epochs: 6
  batch_size: 8

optimizer:
  lr: 2.0e-4

lr_schedule:
  warmup_steps: 1
  final_ratio: 0.1
