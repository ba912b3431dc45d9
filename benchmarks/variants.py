"""Times each loss type and estimator on grpo-short, and the start of a run on a small and on a large file."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
from compare import HERE, US, command_for, peak_resident_bytes
from workloads import WORKLOADS

from swift import RLHFArguments
from swift.model.device import find_device, has_fast_bf16
from swift.pipelines.assembly import build_trainer
from swift.pipelines.plugins import import_plugin
from swift.rl_core.policy_losses import LOSS_TYPES

WORKLOAD = WORKLOADS["grpo-short"]
VARIANTS = [
    *(("loss_type", name) for name in LOSS_TYPES),
    ("advantage_estimator", "rloo"),
    ("advantage_estimator", "reinforce_plus_plus"),
    ("scale_rewards", "gdpo"),
]


def step_phases(flags: dict[str, object]) -> dict[str, float]:
    """The seconds of a run's second step, by phase and in all. With no update, each variant gets the same samples."""
    trainer = build_trainer(RLHFArguments(**flags | {"learning_rate": 0, "max_steps": 2}))
    first, second = trainer.train()["log_history"]
    return second | {"total": 2 * second["train_speed(s/it)"] - first["train_speed(s/it)"]}


def time_variants(flags: dict[str, object], rounds: int) -> None:
    runs: dict[tuple[str, str], list[dict[str, float]]] = {variant: [] for variant in VARIANTS}
    for _ in range(rounds):  # taking turns, so that a slow spell of the machine is shared
        for name, value in VARIANTS:
            runs[name, value].append(step_phases(flags | {name: value}))
    best = {variant: min(lines, key=lambda line: line["total"]) for variant, lines in runs.items()}
    print("| Variant | s/step | vs default | Of which the old policy's pass |\n|---|---|---|---|")
    for (name, value), line in best.items():
        change, extra = line["total"] / best[VARIANTS[0]]["total"] - 1, line.get("seconds/old_policy", 0)
        print(f"| `{name} {value}` | {line['total']:.1f} | {change:+.0%} | {extra:.1f} |")


def time_start(flags: dict[str, object], prompts: Path, sizes: list[int]) -> None:
    lines, dataset = prompts.read_text().splitlines(), prompts.with_name("large.jsonl")
    print("\n| Rows | File, MB | Seconds to the end of a short first step | Peak GB |\n|---|---|---|---|")
    for size in sizes:
        with dataset.open("w") as file:
            file.writelines(json.dumps(json.loads(lines[n % len(lines)]) | {"id": n}) + "\n" for n in range(size))
        short = flags | {"dataset": dataset, "max_steps": 1, "max_completion_length": 4}
        start = time.perf_counter()
        process = psutil.Popen(command_for(US, Path(sys.executable), short, on_gpu=False))
        peak = peak_resident_bytes(process)
        if process.returncode:
            sys.exit(process.returncode)
        print(
            f"| {size:,} | {dataset.stat().st_size / 1e6:.0f} | {time.perf_counter() - start:.1f} | {peak / 1e9:.2f} |"
        )


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each variant, of which the fastest counts")
    parser.add_argument("--rows", type=int, nargs="*", default=[64, 10**6], help="sizes of the files to start on")
    return parser


def main() -> None:
    options, dtype = parser().parse_args(), "bfloat16" if has_fast_bf16(find_device()) else "float32"
    with tempfile.TemporaryDirectory() as name:
        prompts = Path(name, "prompts.jsonl")
        os.environ.update(BENCHMARK_DTYPE=dtype, BENCHMARK_RESULT=str(Path(name, "result.json")))
        import_plugin(str(HERE / "plugin.py"))
        WORKLOAD.write_prompts(options.gsm8k, prompts)
        flags = WORKLOAD.flags(prompts, WORKLOAD.batch_size, dtype, steps=2) | {"output_dir": name}
        if options.rounds:
            time_variants(flags, options.rounds)
        time_start(flags, prompts, options.rows)


if __name__ == "__main__":
    main()
