"""ms-swift's import path for these names."""

from swift.rl_core.data import DataSource
from swift.rl_core.losses import generalized_jsd

__all__ = ["DataSource", "generalized_jsd"]
