"""AdamW, its schedule, and the fp32 copies of low-precision weights that it updates."""

import math
import warnings
from functools import partial

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from swift.arguments import TrainerConfig
from swift.model.adapters import cast_adapters
from swift.utils.errors import UserError


def build_optimizer(weights: list[Tensor], args: TrainerConfig, is_lora: bool) -> torch.optim.Optimizer:
    groups = [
        {"params": [weight for weight in weights if weight.ndim >= 2], "weight_decay": args.weight_decay},
        {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(
        groups,
        lr=(1e-4 if is_lora else 1e-5) if args.learning_rate is None else args.learning_rate,
        betas=(args.adam_beta1, args.adam_beta2),
        eps=args.adam_epsilon,
        fused=args.optim == "adamw_torch_fused",
    )


def build_scheduler(
    optimizer: torch.optim.Optimizer, args: TrainerConfig, max_steps: int
) -> torch.optim.lr_scheduler.LRScheduler:
    warmup_steps = args.warmup_steps or math.ceil(max_steps * args.warmup_ratio)
    try:
        return get_scheduler(args.lr_scheduler_type, optimizer, warmup_steps, max_steps, args.lr_scheduler_kwargs)
    except (TypeError, ValueError) as error:
        raise UserError(f"--lr_scheduler_kwargs do not suit the {args.lr_scheduler_type} schedule: {error}") from error


def seek_schedule(scheduler: torch.optim.lr_scheduler.LRScheduler, step: int) -> float:
    """Sets and returns the learning rate of a step. It follows from the flags, so checkpoints need not hold it."""
    scheduler.last_epoch = step - 1
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch expects to follow an update
        scheduler.step()
    return float(scheduler.get_last_lr()[0])


class MasterWeights:
    """The tensors that the optimiser updates: an fp32 copy of each low-precision weight, or the weight itself.

    Each backward pass adds its gradients to the copies, so sums over micro-batches are in fp32 too.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, fp32_updates: bool) -> None:
        """Adapters are cast to `dtype`, if there is one."""
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        originals = {name: weight.detach() for name, weight in self._weights.items()}
        if dtype:
            cast_adapters(model, dtype)
        is_copied = {name: fp32_updates and weight.dtype != torch.float32 for name, weight in self._weights.items()}
        self.copies: dict[str, Tensor] = {name: own.float() for name, own in originals.items() if is_copied[name]}
        self.tensors = [self.copies.get(name, weight) for name, weight in self._weights.items()]

    def backward(self, loss: Tensor) -> None:
        hooks = [
            self._weights[name].register_post_accumulate_grad_hook(partial(_move_gradient, master))
            for name, master in self.copies.items()
        ]
        try:
            loss.backward()
        finally:
            for hook in hooks:
                hook.remove()

    @torch.no_grad()
    def write_to_model(self) -> None:
        if self.copies:
            torch._foreach_copy_([self._weights[name] for name in self.copies], list(self.copies.values()))

    def restore(self, saved: dict[str, Tensor]) -> None:
        """Takes the saved copies or, where a run kept none, the model's weights as they now are."""
        for name, master in self.copies.items():
            master.copy_(saved.get(name, self._weights[name].detach()))


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None
