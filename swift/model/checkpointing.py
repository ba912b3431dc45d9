"""Gradient checkpointing, set up here for every trainer, and the mode that a model trains in."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel


def set_gradient_checkpointing(model: PreTrainedModel, enabled: bool, options: dict[str, Any] | None) -> None:
    """Non-reentrant unless `options` says otherwise. transformers makes the embeddings' output need a gradient."""
    # transformers is renaming these methods, and warns about the old names where it has the new ones.
    kind = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if enabled:
        getattr(model, f"{kind}_checkpointing_enable")({"use_reentrant": False} | (options or {}))
    elif any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
        getattr(model, f"{kind}_checkpointing_disable")()


def train_without_dropout(model: nn.Module) -> None:
    """Evaluation mode, so that log-probs can be compared, except on layers that need training mode to checkpoint."""
    model.eval()
    for module in model.modules():
        if getattr(module, "gradient_checkpointing", False):
            module.training = True
            # A few families keep a dropout rate on the layer itself, and apply it by this same flag.
            for name, value in vars(module).items():
                if isinstance(value, float) and ("dropout" in name or "layerdrop" in name):
                    setattr(module, name, 0.0)
