"""Runs a model as a chain of layers, so that only a few layers' weights need be on the device at once."""
