"""Runs one rank's program: its lanes, its memory and its part of the store."""
