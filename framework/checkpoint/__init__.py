"""Saves and loads training state, and exports the trained model as a Hugging Face folder."""
