# torch.optim.AdamW, with no decay on parameters of fewer than two dimensions.
name: adamw
