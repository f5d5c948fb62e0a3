"""Evaluates a model on held-out rows, during a run or after it, and chooses among a run's steps by the result."""
