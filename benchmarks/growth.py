"""How a step's time and memory grow with ten times each size, and how memory grows over many steps."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import psutil
from random_step import Job
from transformers import TrainerCallback

from swift.model.device import find_device, peak_memory_gib

BASE = Job("135M", prompt_length=200, completion_length=32, prompts=1)


def one_size(job: Job) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        return job.time_ours(folder)["step"], peak_memory_gib(find_device())


def many_steps(job: Job) -> list[float]:
    class Watch(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            held.append(psutil.Process().memory_info().rss / 2**30)

    held = []
    with tempfile.TemporaryDirectory() as folder:
        trainer = job.ours(folder, gradient_checkpointing=False)
        trainer.add_callback(Watch())
        trainer.train()
    return held


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    return parser


def main() -> None:
    steps, names = parser().parse_args().steps, ("prompt_length", "completion_length", "prompts")
    jobs = {"none": BASE} | {name: replace(BASE, **{name: 10 * getattr(BASE, name)}) for name in names}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        results = dict(zip(jobs, pool.map(one_size, jobs.values()), strict=True))
        held = pool.submit(many_steps, Job("135M", 100, 6, 1, 4, steps, shortest_share=0.2)).result()
    print("| Ten times | Arithmetic | s/step | Time | Peak GiB |\n|---|---|---|---|---|")
    for name, (seconds, peak) in results.items():
        arithmetic, time = jobs[name].operations() / BASE.operations(), seconds / results["none"][0]
        print(f"| {name} | {arithmetic:.1f}x | {seconds:.1f} | {time:.1f}x | {peak:.2f} |")
    print(
        "GiB held after step",
        ", ".join(f"{step}: {held[step - 1]:.2f}" for step in range(steps // 8, steps + 1, steps // 8)),
    )


if __name__ == "__main__":
    main()
