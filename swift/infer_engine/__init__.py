"""Engines that sample completions, behind one protocol."""

from swift.infer_engine.builtin.engine import TreeEngine
from swift.infer_engine.chat_engine import TransformersEngine
from swift.infer_engine.generate_engine import GenerateEngine
from swift.infer_engine.protocol import Engine, InferRequest, RequestConfig

__all__ = ["Engine", "GenerateEngine", "InferRequest", "RequestConfig", "TransformersEngine", "TreeEngine"]
