"""A trainer for each objective."""

from swift.arguments import DPOConfig, GKDConfig, GRPOConfig, SftConfig
from swift.rlhf_trainers.dpo_trainer import DPOTrainer
from swift.rlhf_trainers.gkd_trainer import GKDTrainer
from swift.rlhf_trainers.grpo_trainer import GRPOTrainer
from swift.rlhf_trainers.mixin import RLHFTrainerMixin
from swift.rlhf_trainers.sft_trainer import SftTrainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "GKDConfig",
    "GKDTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "RLHFTrainerMixin",
    "SftConfig",
    "SftTrainer",
]
