"""Times the host's own work in a GRPO step: everything but decoding and the model's passes, which are cut out."""

import argparse
import cProfile
import pstats
import tempfile
import time
from statistics import median

import numpy as np
import torch
from random_models import get_config_values
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from swift import GRPOConfig, GRPOTrainer, get_template
from swift.model.policy import Scored
from swift.rl_core.requests import Generation


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--completions", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--profile", action="store_true")
    return parser


def score_nothing(targets: torch.Tensor, tree, **inputs) -> Scored:
    values = torch.zeros(len(targets), device=targets.device, requires_grad=torch.is_grad_enabled())
    return Scored(values, values.detach(), values.detach(), None, len(tree.token_ids), len(tree.token_ids))


def main() -> None:
    options, rng = parser().parse_args(), np.random.default_rng(0)
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    config = LlamaConfig(**get_config_values("tiny") | {"vocab_size": len(tokenizer), "max_position_embeddings": 2**15})
    shape = (options.completions, options.tokens)
    token_ids, logprobs = rng.integers(100, len(tokenizer), shape).tolist(), (-rng.random(shape)).tolist()
    generations = [Generation(*pair, "length") for pair in zip(token_ids, logprobs, strict=True)]
    with tempfile.TemporaryDirectory() as directory:
        sizes = {"per_device_train_batch_size": options.completions, "max_completion_length": options.tokens}
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_config(config),
            reward_funcs=lambda completions, **kwargs: [len(str(text)) for text in completions],
            args=GRPOConfig(output_dir=directory, max_tokens_per_pass=16384, report_to="none", **sizes),
            template=get_template(tokenizer),
            train_dataset=[{"prompt": f"What is {number} squared? " * 20} for number in range(1000)],
        )
        trainer.rollout.generate = lambda requests, params: generations
        trainer.policy.forward = trainer.reference.policy.forward = score_nothing
        profile, seconds = cProfile.Profile(), []
        for _ in range(7):
            start = time.perf_counter()
            profile.runcall(trainer.accumulate_gradients) if options.profile else trainer.accumulate_gradients()
            seconds.append(time.perf_counter() - start)
    if options.profile:
        pstats.Stats(profile).sort_stats("cumtime").print_stats(60)
    print(f"{median(seconds):.3f} s a step, on {trainer.device}")


if __name__ == "__main__":
    main()
