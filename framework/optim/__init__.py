"""Update rules: the fused AdamW, Muon, the user's own optimizers and their hooks, and learning-rate schedules."""
