"""Pure functions from a model's sizes and a budget to the program of each rank. No tensors, no I/O."""
