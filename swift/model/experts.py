"""Mixtures of experts: the auxiliary loss that spreads tokens evenly over them, and what their kernels allow."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swift.utils.errors import UserError


def router_loss_weight(model: PreTrainedModel, given: float | None) -> float:
    config = model.config.get_text_config()
    if given is None:
        given = getattr(config, "router_aux_loss_coef", 0) if getattr(config, "output_router_logits", False) else 0
    if given and not _own_loss(model):
        raise UserError(f"--router_aux_loss_coef needs a router with such a loss, which {type(model).__name__} lacks.")
    return given


def balancing_loss(model: PreTrainedModel, logits_by_layer: Sequence[Tensor], tokens: Tensor) -> Tensor:
    """The family's own formula, over these tokens: each distinct one once, and no padding."""
    logits = tuple(own.flatten(0, -2)[tokens] for own in logits_by_layer)
    return _own_loss(model)(logits, logits[0].shape[-1], model.config.get_text_config().num_experts_per_tok)


def get_expert_copy_bytes(model: PreTrainedModel) -> int:
    """Return the bytes of expert weights that a CUDA graph copies for each token, in one product.

    PyTorch's grouped product is one kernel only in bfloat16 on Hopper and Blackwell. Elsewhere it waits for the host,
    which a graph cannot, so in eager layers transformers gives each token a copy of its experts.
    """
    sizes = [
        weight[0].nbytes * (getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1)
        for name, weight in model.named_parameters()
        if weight.ndim == 3 and "experts" in name
        if weight.dtype != torch.bfloat16 or torch.cuda.get_device_capability(weight.device)[0] not in (9, 10)
    ]
    return max(sizes, default=0)


def _own_loss(model: PreTrainedModel) -> Any:
    return getattr(sys.modules[type(model.get_decoder()).__module__], "load_balancing_loss_func", None)
