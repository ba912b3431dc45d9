"""The callback class that plugins extend, and their registry."""

from typing import Any

import transformers


class TrainerCallback(transformers.TrainerCallback):
    """Has transformers' hooks. One named in `--callbacks` is built as `cls(args, trainer)`."""

    def __init__(self, args: Any = None, trainer: Any = None) -> None:
        self.args = args
        self.trainer = trainer


callbacks_map: dict[str, Any] = {}
