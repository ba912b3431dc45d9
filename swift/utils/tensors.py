"""Moving nested tensors, which reward-model plugins do with their inputs."""

from collections.abc import Mapping
from typing import Any


def to_device(data: Any, device: Any) -> Any:
    if isinstance(data, Mapping):
        return {name: to_device(value, device) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(to_device(value, device) for value in data)
    return data.to(device) if hasattr(data, "to") else data
