"""Hooks into the training loop: users' own, the progress bar, and the log."""

from swift.callbacks.base import TrainerCallback, callbacks_map

__all__ = ["TrainerCallback", "callbacks_map"]
