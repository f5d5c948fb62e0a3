"""Renders conversations with the model's template, and finds the tokens to learn."""
