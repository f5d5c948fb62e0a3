"""Turns an Axolotl, LLaMA-Factory or TRL recipe into one of Headrace's. It imports no torch.

`convert.py` is the way in. `vocabulary.py` says what each of their keys means here, for the importer and for the error
on an unknown key. Each tool has a file for what is its own, and `training.py` has what all take from transformers.
"""
