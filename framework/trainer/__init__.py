"""The public `Trainer`: a user's own module, optimizer and loop, on the engine."""

from framework.trainer.trainer import Trainer

__all__ = ["Trainer"]
