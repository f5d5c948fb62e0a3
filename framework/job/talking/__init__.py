"""Talks to a model in text: `prompts.py` turns messages into tokens and back, and the rest serves `headrace chat`."""
