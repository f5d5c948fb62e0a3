"""A run's output folder: its lock, its record and its exports."""
