"""Defines what training minimises. `objective.py` has the interface that a new objective implements."""
