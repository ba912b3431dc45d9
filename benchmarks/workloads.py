"""The benchmark's workloads: their flags, their prompts, which are built from a GSM8K file, and their models."""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from PIL import Image, ImageDraw
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, set_seed

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_EDGE = 512  # one of its tiles; by default it would enlarge each image to 17
SYSTEM = "Solve the problem step by step. End with a line of the form '#### <number>'."
NUM_ROWS = 64
_SAMPLING = {"max_completion_length": 128, "temperature": 1.0}
_BY_TYPE = {
    "grpo": _SAMPLING | {"reward_funcs": "spread", "num_generations": 8, "beta": 0.04},
    "gkd": _SAMPLING | {"teacher_model": TEACHER, "lmbda": 1, "beta": 0.5},
    "sft": {"lora_dropout": 0},
    "dpo": {},
}


@dataclass(frozen=True)
class Workload:
    rlhf_type: str
    worked_examples: Sequence[int]  # how many are put before each question, row after row in turn
    step_size: int  # completions, rows or pairs
    batch_size: int
    changes: dict[str, object] = field(default_factory=dict)
    random_model: dict[str, object] | None = None  # how its config differs from the student's
    processes: int = 1

    def flags(self, dataset: Path, batch_size: int, dtype: str, steps: int) -> dict[str, object]:
        """The job in ms-swift's flag names, which every trainer's settings are derived from."""
        common = {
            "rlhf_type": self.rlhf_type,
            "model": STUDENT if self.random_model is None else str(dataset.with_suffix(".model")),
            "dataset": str(dataset),
            "torch_dtype": dtype,
            "tuner_type": "lora",
            "lora_rank": 8,
            "learning_rate": 1e-5,
            "gradient_checkpointing": False,
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": self.step_size // batch_size // self.processes,
            # The timed steps are whole rollouts.
            "max_steps": steps + (steps - 1) % self.changes.get("num_iterations", 1),
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
        }
        return common | _BY_TYPE[self.rlhf_type] | self.changes

    def write_prompts(self, gsm8k: Path, target: Path) -> None:
        problems, rng = [json.loads(line) for line in gsm8k.read_text(encoding="utf-8").splitlines()], random.Random(0)
        with target.open("w", encoding="utf-8") as file:
            for number, (problem, other) in enumerate(pairwise(problems[: NUM_ROWS + 1])):
                examples = rng.sample(problems[NUM_ROWS:], self.worked_examples[number % len(self.worked_examples)])
                file.write(json.dumps(self._row(problem, examples, other)) + "\n")
        if self.random_model is not None:
            _save_random_model(target.with_suffix(".model"), **self.random_model)

    def _row(self, problem: dict[str, str], examples: list[dict[str, str]], other: dict[str, str]) -> dict[str, object]:
        """DPO rejects another problem's answer."""
        shots = "".join(f"Problem: {example['question']}\n{_answer(example)}\n\n" for example in examples)
        question = f"{shots}Problem: {problem['question']}" if shots else problem["question"]
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        if self.rlhf_type in ("sft", "dpo") or self.changes.get("lmbda") == 0:
            messages.append({"role": "assistant", "content": _answer(problem)})
        return {"messages": messages} | ({"rejected_response": _answer(other)} if self.rlhf_type == "dpo" else {})


class ImageWorkload(Workload):
    def write_prompts(self, gsm8k: Path, target: Path) -> None:
        """Each row has a picture of its own, of a few discs."""
        rng = random.Random(0)
        with target.open("w", encoding="utf-8") as file:
            for number in range(NUM_ROWS):
                image, path = Image.new("RGB", (IMAGE_EDGE, IMAGE_EDGE), "white"), target.with_suffix(f".{number}.png")
                for _ in range(rng.randint(2, 6)):
                    centre, colour = [rng.randrange(IMAGE_EDGE) for _ in "xy"], tuple(rng.randbytes(3))
                    ImageDraw.Draw(image).circle(centre, rng.randint(30, 90), colour)
                image.save(path)
                messages = [{"role": "user", "content": "Describe this picture in detail."}]
                file.write(json.dumps({"messages": messages, "images": [str(path)]}) + "\n")


def _answer(problem: dict[str, str]) -> str:
    # GSM8K marks calculator steps as <<...>>, which are not part of the worked answer.
    return re.sub("<<.*?>>", "", problem["answer"])


def _save_random_model(folder: Path, family: str = "llama", **changes: object) -> None:
    """With the student's tokenizer, filled up with made-up words. It hardly ever ends a reply."""
    own, base = AutoTokenizer.from_pretrained(STUDENT), AutoConfig.from_pretrained(STUDENT).to_dict()
    kept = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    kept += " tie_word_embeddings max_position_embeddings bos_token_id eos_token_id pad_token_id"
    config = AutoConfig.for_model(family, **{name: base[name] for name in kept.split()} | changes)
    backend = json.loads(own.backend_tokenizer.to_str())
    backend["model"]["vocab"] |= {f"Ġword{number}": number for number in range(len(own), config.vocab_size)}
    special = {name: getattr(own, name) for name in ("bos_token", "eos_token", "pad_token", "chat_template")}
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(backend)), **special).save_pretrained(folder)
    set_seed(0)
    AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)


_SHORT, _LONG = Workload("grpo", [0], 32, 4), Workload("grpo", [5], 16, 2)
_TURNS = {"multi_turn_scheduler": "feedback", "max_turns": 4, "max_completion_length": 32}
MAIN = {"grpo-short": _SHORT, "grpo-long": _LONG, "gkd": Workload("gkd", [0], 16, 4)}
FEATURES = {
    "grpo-images": ImageWorkload("grpo", [0], 16, 4, {"model": SEEING, "max_pixels": IMAGE_EDGE**2}),
    "grpo-turns": Workload("grpo", [4], 16, 2, _TURNS),
    "sft": Workload("sft", [0, 0, 1, 0, 5, 0, 2, 0], 16, 4, {"dataset_shuffle": False}),
    "dpo": Workload("dpo", [5], 4, 2, {"dataset_shuffle": False}),
}
DEFAULTS = {
    f"{name}-defaults": replace(own, batch_size=1, changes={"gradient_checkpointing": True})
    for name, own in MAIN.items()
}


def _swept(examples: Sequence[int] = (1,), step_size: int = 8, random_model=None, processes=1, **changes) -> Workload:
    return Workload("grpo", examples, step_size, 1, {"max_completion_length": 64} | changes, random_model, processes)


_HYBRID = {"family": "qwen3_5_text", "num_hidden_layers": 12, "hidden_size": 512, "num_attention_heads": 8}
_HYBRID |= {"num_key_value_heads": 2, "head_dim": 64, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
SWEEP = {
    "360M": _swept(model=TEACHER),
    "152k-vocabulary": _swept(random_model={"vocab_size": 151936}),
    "full": _swept(tuner_type="full"),
    "groups-of-2": _swept(num_generations=2),
    "groups-of-16": _swept(step_size=16, num_generations=16),
    "16-tokens": _swept(max_completion_length=16),
    "uneven": _swept([0, 0, 4, 0], 16, num_generations=4, dataset_shuffle=False),
    "uneven-replies": _swept([0, 2], num_generations=4, max_completion_length=512, dataset_shuffle=False),
    "beta-0": _swept(beta=0),
    "2-iterations": _swept(num_iterations=2),
    "2-processes": _swept(step_size=16, processes=2),
    "2048-tokens": _swept(step_size=4, random_model={}, num_generations=4, max_completion_length=2048, beta=0),
    "qwen3.5": _swept(random_model=_HYBRID),
    "gkd-dataset": Workload("gkd", [0], 8, 1, {"lmbda": 0, "dataset_shuffle": False}),
}
WORKLOADS = MAIN | FEATURES | DEFAULTS | SWEEP
GROUPS = {"main": MAIN, "features": FEATURES, "defaults": DEFAULTS, "sweep": SWEEP}
