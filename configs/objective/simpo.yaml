# Simple preference optimisation, over mean log-probabilities and with no reference model.
name: simpo
