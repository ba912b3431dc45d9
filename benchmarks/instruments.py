"""What every trainer under test is given: the same reward and the same stopwatch."""

import json
import os
import time
import zlib
from pathlib import Path

import torch
from transformers import TrainerCallback

# Lets fp32 products use bf16 instructions, which speeds up the peers' fp32 LoRA layers.
if os.environ["BENCHMARK_DTYPE"] == "bfloat16":
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"


FEEDBACK = {"role": "user", "content": "That is not finished. Go on with the next step."}


def spread(texts: list[str]) -> list[float]:
    """A reward that differs within every group, so that no trainer can skip work."""
    return [zlib.crc32(text.encode()) / 2**32 for text in texts]


class Stopwatch(TrainerCallback):
    """Writes the time between the ends of consecutive optimiser steps to $BENCHMARK_RESULT."""

    def __init__(self, *_):
        self.step_ends = []

    def on_train_begin(self, args, state, control, **kwargs):
        self.first_step_at = time.time()

    def on_step_end(self, args, state, control, **kwargs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.step_ends.append(time.perf_counter())

    def on_train_end(self, args, state, control, **kwargs):
        keys = {"lengths": "completions/mean_length", "sampling": "seconds/sampling"}
        result = {
            "seconds": [end - start for start, end in zip(self.step_ends, self.step_ends[1:], strict=False)],
            **{name: [line[key] for line in state.log_history if key in line][1:] for name, key in keys.items()},
            "first_step_at": self.first_step_at,
            "gpu_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_available() else None,
        }
        if state.is_world_process_zero:
            Path(os.environ["BENCHMARK_RESULT"]).write_text(json.dumps(result))
