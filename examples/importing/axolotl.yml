# A recipe in Axolotl's words, to try `headrace import` on. See docs/migrating.md.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: examples/chats.jsonl
    type: chat_template
output_dir: runs/imported

adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true

micro_batch_size: 1
gradient_accumulation_steps: 4
num_epochs: 3
learning_rate: 2e-4
warmup_ratio: 0.1

neftune_noise_alpha: 5
gradient_checkpointing: true
flash_attention: true
