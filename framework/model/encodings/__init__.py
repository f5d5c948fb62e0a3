"""Packed forms of frozen weights, such as four bits for each, and their decoders."""
