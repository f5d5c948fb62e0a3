# Stays at optimizer.lr after the warm-up.
name: constant
