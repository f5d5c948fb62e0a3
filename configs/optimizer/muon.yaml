# torch.optim.Muon for the blocks' matrices, and torch.optim.AdamW for the rest. See docs/muon.md.
name: muon
