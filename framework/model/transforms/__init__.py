"""Changes a model before it trains: LoRA, freezing, packed attention and tiling."""
