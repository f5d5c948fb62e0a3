"""Turns a config into a training run in an output folder."""
