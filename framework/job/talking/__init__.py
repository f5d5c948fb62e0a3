"""Talks to a model in text.

`prompts.py` turns messages into tokens and back, `samples.py` answers `report.prompts`, and the rest serves
`headrace chat`.
"""
