"""The released import path of `mmrl.run.checkpoints`."""

from mmrl.run.checkpoints import FORMAT, Checkpoint

__all__ = ["FORMAT", "Checkpoint"]
