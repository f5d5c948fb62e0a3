"""Update rules: the fused AdamW, the user's own optimizers and their hooks, and learning-rate schedules."""
