# Odds-ratio preference optimisation: SFT on the chosen reply, with no reference model.
name: orpo
