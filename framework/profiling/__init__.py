"""Measures or estimates layers, links and memory, and asks the planner for a plan."""
