"""Reads checkpoints that were published quantized, and keeps their bytes packed."""
