"""Runs a module that starts in host memory while its layers load."""

from framework.inference.streamed import Streamed, stream

__all__ = ["Streamed", "stream"]
