"""Runs a language model's layers on new tokens, with a key-value cache of the earlier ones."""
