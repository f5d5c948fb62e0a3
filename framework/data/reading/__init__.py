"""Reads data files and hub data sets as a stream of examples."""
