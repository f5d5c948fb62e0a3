# Teaches a small vision-language model made-up names for drawn shapes, with LoRA. It takes a few minutes on a CPU.
#   pip install '.[images,lora]'
#   python examples/shapes.py draw runs/drawings
#   headrace examples/shapes.yaml output_dir=runs/shapes
#   python examples/shapes.py ask runs/shapes/model
defaults:
  - override lr_schedule: linear

model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct

lora:
  rank: 16

data:
  train: runs/drawings/rows.jsonl
  eval_fraction: 0.05
  # One tile of 256 x 256 pixels for each image, and not 17 of 512 x 512. The export keeps these settings.
  processor:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16  # the model makes one token of each 64 x 64 pixels

train:
  epochs: 1
  batch_size: 4

optimizer:
  lr: 1.0e-3

lr_schedule:
  warmup_ratio: 0.1
