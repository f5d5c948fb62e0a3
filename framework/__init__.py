"""Headrace: pipeline-parallel training that streams a model's layers from host memory."""
