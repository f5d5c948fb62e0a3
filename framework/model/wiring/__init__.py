"""Runs the layers of a model whose blocks hand on more than one hidden state. `tracer.py` explains how."""
