"""Scoring completions."""

from swift.rewards.orm import ORM, AsyncORM, Format, MathAccuracy, orms
from swift.rewards.rm_plugin import rm_plugins
from swift.rl_core.interaction import MultiTurnScheduler, multi_turns  # one of ms-swift's examples looks for them here

__all__ = ["ORM", "AsyncORM", "Format", "MathAccuracy", "MultiTurnScheduler", "multi_turns", "orms", "rm_plugins"]
