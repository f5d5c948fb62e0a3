# Load, wait, compute: the baseline.
name: on_demand
