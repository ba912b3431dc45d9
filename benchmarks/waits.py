"""Times a rollout of 32 trajectories with and without tools that keep each turn waiting."""

import argparse
import asyncio
import os
import random
import statistics
import time
from collections import Counter
from pathlib import Path

from workloads import WORKLOADS

from swift import RLHFArguments
from swift.model.device import find_device, has_fast_bf16
from swift.pipelines.assembly import build_trainer

TRAJECTORIES = 32
LONGEST_WAIT = 2.0


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--tokens", type=int, nargs="+", default=[32], help="in each turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work_dir", type=Path, default=Path("output/benchmark"))
    return parser


def main() -> None:
    options = parser().parse_args()
    options.work_dir.mkdir(parents=True, exist_ok=True)
    workload, rows = WORKLOADS["grpo-turns"], options.work_dir / "grpo-turns.jsonl"
    workload.write_prompts(options.gsm8k, rows)
    dtype = os.environ["BENCHMARK_DTYPE"] = "bfloat16" if has_fast_bf16(find_device()) else "float32"
    import plugin

    class Waiting(plugin.Feedback):
        async def step(self, infer_request, response_choice, current_turn):
            waited[infer_request.uuid] += (seconds := dice.uniform(0, longest))
            await asyncio.sleep(seconds)
            return super().step(infer_request, response_choice, current_turn)

    plugin.multi_turns["feedback"], dice = Waiting, random.Random(0)
    print("| Tokens a turn | No waits | Slowest trajectory's waits | With waits | Ratio |\n" + "|---" * 5 + "|")
    for tokens in options.tokens:
        flags = workload.flags(rows, TRAJECTORIES, dtype, 1) | {"gradient_accumulation_steps": 1}
        trainer = build_trainer(
            RLHFArguments(**flags | {"max_completion_length": tokens, "output_dir": options.work_dir})
        )
        rounds = []
        for _ in range(options.rounds):
            position, seconds = trainer.stream.position, []
            for longest in (0, LONGEST_WAIT):  # noqa: B007
                trainer.stream.seek(position)
                waited, start = Counter(), time.perf_counter()
                trainer.draw()
                seconds.append(time.perf_counter() - start)
            slowest = max(waited.values())
            rounds.append((seconds[0], slowest, seconds[1], seconds[1] / max(seconds[0], slowest)))
        print(
            f"| {tokens} | " + " | ".join(f"{statistics.median(own):.2f}" for own in zip(*rounds, strict=True)) + " |"
        )


if __name__ == "__main__":
    main()
