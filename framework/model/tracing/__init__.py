"""Learns what a model does by running its own code with parts of it absent."""
