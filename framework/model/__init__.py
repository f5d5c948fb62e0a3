"""A transformers model as a chain of layers, whose weights load one bundle at a time."""
