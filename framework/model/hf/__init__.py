"""Loads, converts and writes Hugging Face models and tokenizers."""
