"""What a LoRA adapter may hold beside its two factors, and the reading of one that peft has saved."""
