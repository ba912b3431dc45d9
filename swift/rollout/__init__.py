"""Rows to prompts, and prompts to finished samples."""

from swift.utils.lazy import lazy_exports

__all__, __getattr__, __dir__ = lazy_exports(
    __name__, {"multi_turn": ["MultiTurnScheduler", "RolloutScheduler", "multi_turns"], "gym_env": ["Env", "envs"]}
)
