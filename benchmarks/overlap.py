"""Measures how much of a slow reward's wait `--async_generate` hides, with a rollout server on this machine."""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from workloads import STUDENT, WORKLOADS

from swift import RLHFArguments, rlhf_main
from swift.model.device import find_device, has_fast_bf16
from swift.rewards import orms

WORKLOAD = WORKLOADS["grpo-short"]


def run(flags: dict[str, object], wait: float, is_async: bool) -> tuple[float, float]:
    """The median seconds of a step and of its update. A step is the time between two calls of the reward."""
    calls = []

    def waiting(completion_ids: list[list[int]]) -> list[int]:
        calls.append(time.perf_counter())
        time.sleep(wait)
        return [sum(ids) for ids in completion_ids]

    orms["waiting"] = waiting
    lines = rlhf_main(RLHFArguments(**flags | {"reward_funcs": "waiting"}, async_generate=is_async))["log_history"]
    steps = [end - start for start, end in pairwise(calls[1:])]
    return statistics.median(steps), statistics.median(line["seconds/update"] for line in lines)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--max_completion_length", type=int, default=32)
    return parser


def main() -> None:
    options, dtype = parser().parse_args(), "bfloat16" if has_fast_bf16(find_device()) else "float32"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "swift.cli", "rollout", "--model", STUDENT, "--port", str(port)]
    command += ["--vllm_enforce_eager", "--vllm_gpu_memory_utilization", "0.3"]
    # Each side gets cores of its own, as it would get GPUs. On shared ones, sampling would only slow the update down.
    torch.set_num_threads(threads := max(1, torch.get_num_threads() // 2))
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, env=environment) as server:
        try:
            WORKLOAD.write_prompts(options.gsm8k, prompts := Path(folder, "prompts.jsonl"))
            flags = WORKLOAD.flags(prompts, WORKLOAD.batch_size, dtype, options.steps)
            flags |= {"output_dir": folder, "use_vllm": True, "vllm_server_port": port}
            flags |= {"max_completion_length": options.max_completion_length}
            no_wait, update = run(flags, 0, is_async=False)
            (in_turn, _), (ahead, _) = (run(flags, update, is_async) for is_async in (False, True))
        finally:
            server.terminate()
    print(f"A step takes {no_wait:.1f} s with no wait. With a wait of {update:.1f} s, an update's time, it takes")
    print(
        f"{in_turn:.1f} s in turn and {ahead:.1f} s running ahead, which hides {(in_turn - ahead) / update:.0%} of it."
    )


if __name__ == "__main__":
    main()
