"""Arranges tokenised rows in steps and micro-batches."""
