"""Times whole optimiser steps on a GPU against TRL with colocated vLLM and Liger. It needs no network."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

# The objective and the student's size. GKD's teacher is 7B.
CASES = {"grpo-0.5B": ("grpo", "0.5B"), "grpo-7B": ("grpo", "7B"), "gkd": ("gkd", "0.5B"), "tiny": ("grpo", "tiny")}
TRAINERS = ("swift-rlhf", "trl")
WORKER = Path(__file__).with_name("gpu_worker.py")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:3])
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each workload, after one that is not")
    parser.add_argument("--prompts", type=int, default=16, help="in a step, each with 8 completions")
    parser.add_argument("--flags", type=json.loads, default={}, help="JSON of further swift-rlhf flags")
    parser.add_argument("--peer_flags", type=json.loads, default={}, help="JSON of further TRL settings")
    parser.add_argument("--peer_python", default=sys.executable, help="an interpreter with TRL, vLLM and Liger")
    parser.add_argument("--model_directory", default="output/benchmark/models", help="keeps the random models")
    return parser


def run_worker(python: str, job: dict) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        job = job | {"output_directory": directory, "start_time": time.time()}
        subprocess.run([python, WORKER, json.dumps(job)], stdout=sys.stderr, check=True)
        return json.loads(Path(directory, "result.json").read_text())


def format_rows(case: str, results: dict[str, dict]) -> list[str]:
    def get_mean(trainer: str, workload: str, name: str) -> float:
        return mean([step[name] for step in results[trainer]["steps"] if step["workload"] == workload][1:])

    rows = []
    for workload in dict.fromkeys(step["workload"] for result in results.values() for step in result["steps"]):
        for trainer, result in results.items():
            step, sampling, length = (get_mean(trainer, workload, name) for name in ("step", "sampling", "length"))
            has_ratio = trainer != "trl" and "trl" in results
            ratio = f"{get_mean('trl', workload, 'step') / step:.1f}x" if has_ratio else ""
            cells = [case, workload, trainer, f"{step:.2f}", ratio, f"{sampling:.2f}", f"{length:.0f}"]
            rows.append(f"| {' | '.join(cells)} | {result['peak_gib']:.1f} | {result['first_step']:.0f} |")
    return rows


def main() -> None:
    options, rows = parser().parse_args(), []
    for case in options.cases:
        (objective, size), results = CASES[case], {}
        job = {"objective": objective, "size": size, "steps": options.steps, "models": options.model_directory}
        job["prompts"] = options.prompts
        if not all(Path(options.model_directory, own).exists() for own in [size] + ["7B"] * (objective == "gkd")):
            run_worker(sys.executable, job | {"trainer": None})
        for trainer in options.trainers:
            is_peer = trainer == "trl"
            python, flags = (options.peer_python, options.peer_flags) if is_peer else (sys.executable, options.flags)
            results[trainer] = run_worker(python, job | {"trainer": trainer, "flags": flags})
        rows += format_rows(case, results)
    print("| Case | Workload | Trainer | s/step | Ratio | Sampling, s | Mean length | Peak GiB | First step, s |")
    print("|---" * 9 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
