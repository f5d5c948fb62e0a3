"""Passes without gradients: a reference, a teacher, and generation."""
