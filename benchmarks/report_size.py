"""Times writing the report of a large run, and opening it in Chromium."""

import argparse
import json
import math
import random
import shutil
import statistics
import time
import tracemalloc
from pathlib import Path

from playwright.sync_api import sync_playwright

from swift.report import write_report

GROUP_SIZE, GROUPS_PER_STEP = 8, 16
WORDS = "so the total is we add then each of 12 7 48 apples remain which gives = + - first next cost per day".split()  # noqa: SIM905


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--completions", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work_dir", type=Path, default=Path("output/benchmark"))
    parser.add_argument("--keep", action="store_true", help="the runs, which take 5 GB for a million completions")
    return parser


def write_run(folder: Path, completions: int) -> None:
    """Prompts of 800 words and completions of 150 to 450, a word being about a token."""
    dice, steps = random.Random(0), math.ceil(completions / GROUP_SIZE / GROUPS_PER_STEP)
    words = dice.choices(WORDS, k=100_000)

    def text(length: int) -> str:
        start = dice.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "args.json").write_text(json.dumps({"rlhf_type": "grpo", "logging_steps": 1}))
    with (folder / "logging.jsonl").open("w") as metrics, (folder / "completions.jsonl").open("w") as log:
        for step in range(1, steps + 1):
            skill, records = 0.2 + 0.6 * step / steps, []
            for group in range(GROUPS_PER_STEP):
                prompt = f"<|im_start|>user\n{text(800)}<|im_end|>\n<|im_start|>assistant\n"
                rewards = [float(dice.random() < skill) for _ in range(GROUP_SIZE)]
                for reward in rewards:
                    length = dice.randint(150, 450)
                    records.append(
                        {"step": str(step), "prompt_id": group, "prompt": prompt, "completion": text(length)}
                        | {"accuracy": reward, "total_reward": reward, "advantages": reward - sum(rewards) / GROUP_SIZE}
                        | {"num_tokens": length, "finish_reason": "stop", "solution": "48"}
                    )
            print(json.dumps({name: [record[name] for record in records] for name in records[0]}), file=log)
            means = {"reward": skill, "rewards/accuracy/mean": skill, "rewards/format/mean": 0.9, "kl": skill / 20}
            means |= {"entropy/sampled": 1 - skill, "completions/mean_length": 300, "grad_norm": 0.5, "loss": 0.01}
            means |= {"frac_reward_zero_std": 0.2, "completions/clipped_ratio": 0.05, "sampler_gap/mean": 0.02}
            means |= {"reward_length_correlation": 0.1, "seconds/sampling": 9, "seconds/update": 4}
            means |= {"tokens/computed": 51_200, "tokens/unshared": 140_800}
            line = {name: mean * dice.uniform(0.9, 1.1) for name, mean in means.items()}
            print(json.dumps(line | {"step": step}), file=metrics)


def seconds_to_write(folder: Path) -> float:
    start = time.perf_counter()
    write_report([folder], folder / "report.html")
    return time.perf_counter() - start


def seconds_to_open(report: Path) -> float:
    """In a fresh browser, until the completions are shown and the last chart is drawn."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        start = time.perf_counter()
        page.goto(report.resolve().as_uri())
        page.wait_for_function("() => document.body.dataset.ready")
        return time.perf_counter() - start


def main() -> None:
    options = parser().parse_args()
    print("| Completions | Log, MB | Page, MB | Writing, s | Writing's memory, MB | Opening, s |\n" + "|---" * 6 + "|")
    for completions in options.completions:
        folder = options.work_dir / f"report-{completions}"
        write_run(folder, completions)
        writing = statistics.median(seconds_to_write(folder) for _ in range(options.rounds))
        tracemalloc.start()
        seconds_to_write(folder)
        memory = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        opening = statistics.median(seconds_to_open(folder / "report.html") for _ in range(options.rounds))
        log, page = ((folder / name).stat().st_size / 1e6 for name in ["completions.jsonl", "report.html"])
        print(f"| {completions:,} | {log:,.0f} | {page:.0f} | {writing:.1f} | {memory:.0f} | {opening:.1f} |")
        if not options.keep:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
