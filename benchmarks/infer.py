"""Times `swift infer` and transformers' `model.generate` on the same prompts, from the weights on disk to the text."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import STUDENT, WORKLOADS

from swift import InferArguments, infer_main
from swift.model.device import find_device, has_fast_bf16

SAMPLES = 8


def with_generate(dialogues: list, tokens: int, dtype: str, prompts_at_once: int) -> int:
    """Returns the number of tokens sampled."""
    tokenizer = AutoTokenizer.from_pretrained(STUDENT, padding_side="left")
    model, count = AutoModelForCausalLM.from_pretrained(STUDENT, dtype=dtype).to(find_device()), 0
    for start in range(0, len(dialogues), prompts_at_once):
        inputs = tokenizer.apply_chat_template(
            dialogues[start : start + prompts_at_once], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        with torch.inference_mode():
            ids = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=tokens, num_return_sequences=SAMPLES)
        tokenizer.batch_decode(replies := ids[:, inputs["input_ids"].shape[1] :])
        count += int((replies != tokenizer.pad_token_id).sum())
    return count


def with_swift(rows: Path, tokens: int, dtype: str) -> int:
    flags = {"max_new_tokens": tokens, "num_generations": SAMPLES, "temperature": 1, "torch_dtype": dtype}
    records = infer_main(InferArguments(model=STUDENT, val_dataset=rows, result_path=f"{rows}.out.jsonl", **flags))
    return sum(record["num_tokens"] for record in records)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--workload", choices=["grpo-short", "grpo-long"], default="grpo-short", help="whose prompts")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--batches", type=int, nargs="+", default=[4, 16], help="prompts that generate takes at once")
    return parser


def main() -> None:
    options, dtype = parser().parse_args(), "bfloat16" if has_fast_bf16(find_device()) else "float32"
    with tempfile.TemporaryDirectory() as folder:
        WORKLOADS[options.workload].write_prompts(options.gsm8k, rows := Path(folder, "rows.jsonl"))
        rows.write_text("\n".join(lines := rows.read_text().splitlines()[: options.prompts]))
        dialogues = [json.loads(line)["messages"] for line in lines]
        with_generate(dialogues[:1], 1, dtype, 1)  # so that neither side pays for imports
        jobs = {"swift infer": lambda: with_swift(rows, options.tokens, dtype)} | {
            f"model.generate, {size} prompts at once": lambda size=size: with_generate(
                dialogues, options.tokens, dtype, size
            )
            for size in options.batches
        }
        print("| Sampler | Seconds | Tokens |\n|---|---|---|")
        for name, job in jobs.items():
            start, count = time.perf_counter(), job()
            print(f"| {name} | {time.perf_counter() - start:.1f} | {count:,} |", flush=True)


if __name__ == "__main__":
    main()
