"""Refuses a module or a loss whose result would differ from plain PyTorch's."""
