"""Faster forms of some kinds of layer, each in place of one function of the model's own code."""
