"""Trains swift-rlhf and TRL alike on one-word questions, prints their accuracies, and plots reward against time."""

import argparse
import json
import shutil
import tempfile
import time
from difflib import SequenceMatcher
from pathlib import Path

import plotly.graph_objects as go
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from playwright.sync_api import sync_playwright
from transformers import TrainerCallback, set_seed
from workloads import STUDENT

import swift

SETTINGS = {
    "num_generations": 8,
    "per_device_train_batch_size": 32,
    "max_completion_length": 8,
    "temperature": 1.0,
    "beta": 0,
    "loss_type": "grpo",
    "learning_rate": 5e-4,
    "lr_scheduler_type": "constant",
    "adam_beta2": 0.95,
    "weight_decay": 0.1,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}
COLOURS = {"swift-rlhf": "#2563eb", "TRL": "#ea580c"}


def similar(completions, solution, **kwargs):
    pairs = zip(completions, solution, strict=True)
    return [SequenceMatcher(None, messages[-1]["content"], gold).ratio() for messages, gold in pairs]


class Curve(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        self.start, self.seconds, self.rewards = time.perf_counter(), [], []

    def on_log(self, *args, logs, **kwargs):
        if "reward" in logs:
            self.seconds.append(time.perf_counter() - self.start)
            self.rewards.append(logs["reward"])


def train(name: str, seed: int, options: argparse.Namespace, folder: Path) -> tuple[Curve, float]:
    """The curve, and the share of the validation rows whose greedy answer is exactly right."""
    rows = [json.loads(line) for line in options.train.read_text().splitlines()]
    rows = Dataset.from_list(rows).rename_column("messages", "prompt")
    set_seed(seed)
    model, tokenizer = swift.get_model_processor(STUDENT)
    model, curve = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")), Curve()
    settings = SETTINGS | {"output_dir": str(folder), "seed": seed, "data_seed": seed, "max_steps": options.steps}
    parts = {"reward_funcs": similar, "train_dataset": rows, "callbacks": [curve]}
    if name == "TRL":
        args = trl.GRPOConfig(**settings, bf16=False, use_cpu=model.device.type == "cpu")
        trl.GRPOTrainer(model, args=args, processing_class=tokenizer, **parts).train()
    else:
        swift.GRPOTrainer(model, args=swift.GRPOConfig(**settings), **parts).train()
    model.save_pretrained(folder / "adapter")
    asked = {"val_dataset": options.validation, "max_new_tokens": 8, "result_path": folder / "answers.jsonl"}
    records = swift.infer_main(swift.InferArguments(adapters=folder / "adapter", temperature=0, **asked))
    return curve, sum(one["response"] == one["solution"] for one in records) / len(records)


def plot(curves: dict[str, list[Curve]], target: Path) -> None:
    figure = go.Figure(layout={"template": "simple_white", "margin": {"t": 20, "b": 50, "l": 60, "r": 20}})
    for name, own in curves.items():
        for curve in own:
            style = {"name": name, "line_color": COLOURS[name], "showlegend": curve is own[0], "mode": "lines"}
            figure.add_scatter(x=curve.seconds, y=curve.rewards, **style)
    figure.update_layout(xaxis_title="Seconds of training", yaxis_title="Mean reward of a step")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 800, "height": 380}, offline=True)
        page.set_content(figure.to_html(config={"displayModeBar": False}))
        page.screenshot(path=target)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="JSONL with messages and a one-word solution")
    parser.add_argument("validation", type=Path, help="the same")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--plot", type=Path, default=Path("learning.png"))
    return parser


def main() -> None:
    options, curves, lines = parser().parse_args(), {name: [] for name in COLOURS}, []
    for seed in range(3):
        for name in curves:
            with tempfile.TemporaryDirectory() as folder:
                curve, accuracy = train(name, seed, options, Path(folder))
            curves[name].append(curve)
            lines.append(f"| {name} | {seed} | {accuracy:.1%} | {curve.seconds[-1]:.0f} |")
    print("| Trainer | Seed | Accuracy | Seconds |\n|---|---|---|---|", *lines, sep="\n", flush=True)
    plot(curves, options.plot)


if __name__ == "__main__":
    main()
