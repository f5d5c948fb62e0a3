"""The commands, and what they print."""

from framework.cli.commands import main

__all__ = ["main"]
