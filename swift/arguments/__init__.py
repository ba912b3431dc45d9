"""Flags, their defaults and their checks. Nothing here imports torch or opens a model, dataset or plugin."""

from swift.arguments.configs import DPOConfig, GKDConfig, GRPOConfig, RLHFConfig, SftConfig, TrainerConfig
from swift.arguments.server import RolloutArguments
from swift.arguments.shipping import ExportArguments, InferArguments, ReportArguments
from swift.arguments.training import RLHFArguments, SftArguments

__all__ = [
    "DPOConfig",
    "ExportArguments",
    "GKDConfig",
    "GRPOConfig",
    "InferArguments",
    "RLHFArguments",
    "RLHFConfig",
    "ReportArguments",
    "RolloutArguments",
    "SftArguments",
    "SftConfig",
    "TrainerConfig",
]
