"""Reads what a user has typed: text that must stay as it is, and keys that need advice."""
