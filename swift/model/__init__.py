"""Loading models, adapters, gradient checkpointing, tree attention and the chunked head."""

from swift.model.loading import get_model_processor

__all__ = ["get_model_processor"]
