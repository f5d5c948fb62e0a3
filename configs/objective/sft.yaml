# Supervised fine-tuning: the cross-entropy of the targets.
name: sft
