"""A GRPO job on random weights and random prompts, which needs no network. A completion hardly ever ends early."""

import random
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from random_models import SHAPES, create_tokenizer, get_config_values
from transformers import AutoModelForCausalLM, LlamaConfig

from swift import GRPOConfig, GRPOTrainer, get_template
from swift.model.device import find_device, has_fast_bf16


@dataclass(frozen=True)
class Job:
    size: str
    prompt_length: int
    completion_length: int
    prompts: int  # in a step
    group_size: int = 8
    steps: int = 2
    shortest_share: float = 1.0  # of the prompt length, down to which prompts vary

    def ours(self, folder: str, **flags: object) -> GRPOTrainer:
        model, tokenizer, rows = self._parts()
        args = GRPOConfig(**self._settings(folder) | flags)
        return GRPOTrainer(model, reward_funcs=chance, template=get_template(tokenizer), train_dataset=rows, args=args)

    def time_ours(self, folder: str, **flags: object) -> dict[str, float]:
        """The last step's seconds by phase."""
        line = self.ours(folder, **flags).train()["log_history"][-1]
        phases = {name: line[f"seconds/{name}"] for name in ("sampling", "update")}
        return phases | {"step": sum(value for name, value in line.items() if name.startswith("seconds/"))}

    def operations(self) -> float:
        """Of a step's matrix products, with each distinct token once: sampling, the reference, forward and backward."""
        vocabulary, hidden, inner, layers, heads, key_heads = SHAPES[self.size]
        prompt, length, sampled = self.prompt_length, self.completion_length, self.group_size * self.completion_length
        weights = layers * hidden * (3 * inner + 2 * hidden + 2 * hidden * key_heads // heads)
        pairs = prompt**2 / 2 + sampled * (prompt + length / 2)
        linear = 2 * ((prompt + sampled) * weights + sampled * hidden * vocabulary)
        return self.prompts * (4 * linear + 5 * 4 * layers * hidden * pairs)

    def _settings(self, folder: str) -> dict[str, object]:
        return {
            "output_dir": folder,
            "num_generations": self.group_size,
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": self.prompts * self.group_size // 4,
            "max_completion_length": self.completion_length,
            "max_steps": self.steps,
            "beta": 0.04,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
        }

    def _parts(self):
        rng, config = (
            random.Random(0),
            LlamaConfig(**get_config_values(self.size), eos_token_id=None, max_position_embeddings=2**15),
        )
        with (device := find_device()):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if has_fast_bf16(device) else None)
        words = [f"w{index}" for index in range(config.vocab_size)]
        lengths = (rng.uniform(self.shortest_share, 1) * self.prompt_length for _ in range(self.steps * self.prompts))
        rows = [{"prompt": " ".join(rng.choices(words, k=round(length)))} for length in lengths]
        tokenizer = create_tokenizer(len(words), len(words) - 1)
        return get_peft_model(model, LoraConfig(target_modules="all-linear")), tokenizer, rows


def chance(completions, **kwargs):
    return [random.random() for _ in completions]
