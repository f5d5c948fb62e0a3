"""Turns a user's data files into micro-batches. `corpus.open_corpus` is the way in.

    files --reading/--> examples --encoder.py, chat/--> rows --cache.py--> disk --batching/--> micro-batches

A row is a sequence of token ids with their labels. Its targets are the tokens that the loss is computed on.
For objectives that score whole sequences, a row may be one side of a pair, or have a verdict or a class.
"""
