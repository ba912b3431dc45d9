"""Runs one workload with TRL. Its argument is the workload's flags as JSON."""

import json
import math
import sys
from functools import partial

import torch
import trl
from datasets import Image, List, load_dataset
from instruments import FEEDBACK, Stopwatch, spread
from peft import LoraConfig
from transformers import AutoProcessor

SAME_NAME = (
    *("output_dir", "max_completion_length", "temperature", "learning_rate", "gradient_checkpointing", "max_steps"),
    *("beta", "logging_steps", "per_device_train_batch_size", "gradient_accumulation_steps", "save_strategy"),
    *("report_to", "use_vllm", "num_iterations"),
)


def spread_reward(completions, **kwargs):
    return spread([messages[-1]["content"] for messages in completions])


def as_pair(row):
    prompt, reply = row["prompt"][:-1], row["prompt"][-1:]
    if "rejected_response" not in row:
        return {"prompt": prompt, "completion": reply}
    return {"prompt": prompt, "chosen": reply, "rejected": [{"role": "assistant", "content": row["rejected_response"]}]}


def with_feedback(prompts, trainer, turns):
    """TRL's own generation, turn after turn, with the feedback's tokens between and masked."""
    tokenizer, (prompt_ids, _) = trainer.processing_class, trainer._tokenize_prompts(prompts)
    between = f"\n<|im_start|>user\n{FEEDBACK['content']}<|im_end|>\n<|im_start|>assistant\n"
    completions, masks, logprobs = ([[] for _ in prompts] for _ in range(3))
    for turn in range(turns):
        contexts = [prompt + own for prompt, own in zip(prompt_ids, completions, strict=True)]
        replies, chances, _ = trainer._generate_single_turn(contexts, None, 1 if turn else trainer.num_generations)
        for row, reply in enumerate(replies):
            closing = "" if reply[-1] == tokenizer.eos_token_id else tokenizer.eos_token
            added = tokenizer.encode(closing + between) if turn + 1 < turns else []
            completions[row] += reply + added
            masks[row] += [1] * len(reply) + [0] * len(added)
            logprobs[row] += chances[row] + [0.0] * len(added) if chances else []
    output = {"prompt_ids": prompt_ids, "completion_ids": completions, "env_mask": masks}
    return output | {"logprobs": logprobs if chances else None}


def main(flags: dict) -> None:
    dtype = {"dtype": flags["torch_dtype"]}
    settings = {name: flags[name] for name in SAME_NAME if name in flags}
    # bf16=False is no autocast: with bf16 weights, that is pure bf16 arithmetic.
    settings |= {"model_init_kwargs": dtype, "bf16": False, "use_cpu": not torch.cuda.is_available()}
    if flags.get("use_vllm"):
        settings |= {"vllm_mode": "colocate", "vllm_max_model_length": 1920 + flags["max_completion_length"]}
    parts = {
        "model": flags["model"],
        "train_dataset": load_dataset("json", data_files=flags["dataset"])["train"].rename_column("messages", "prompt"),
        "peft_config": LoraConfig(r=flags["lora_rank"], lora_alpha=32, target_modules="all-linear"),
        "callbacks": [Stopwatch()],
    }
    if flags["tuner_type"] == "full":
        del parts["peft_config"]
    if pixels := flags.get("max_pixels"):
        parts["train_dataset"] = parts["train_dataset"].cast_column("images", List(Image()))
        parts["processing_class"] = AutoProcessor.from_pretrained(
            flags["model"], size={"longest_edge": math.isqrt(pixels)}
        )
        parts["peft_config"].target_modules = r".*text_model.*_proj"  # the tower is frozen, as it is for the others
    if turns := flags.get("max_turns"):
        parts["rollout_func"] = partial(with_feedback, turns=turns)
    if flags["rlhf_type"] in ("sft", "dpo"):
        del settings["use_vllm"]
        # The same rows as the others in each step, and none cut short.
        settings |= {"max_length": None, "train_sampling_strategy": "sequential"}
        rows = parts["train_dataset"]
        parts["train_dataset"] = rows.map(as_pair, remove_columns=rows.column_names)
        kind = flags["rlhf_type"].upper()
        trainer = getattr(trl, f"{kind}Trainer")(args=getattr(trl, f"{kind}Config")(**settings), **parts)
    elif flags["rlhf_type"] == "grpo":
        config = trl.GRPOConfig(num_generations=flags["num_generations"], loss_type="grpo", **settings)
        config.shuffle_dataset = flags.get("dataset_shuffle", True)
        trainer = trl.GRPOTrainer(args=config, reward_funcs=spread_reward, **parts)
    else:
        config = trl.DistillationConfig(teacher_model_init_kwargs=dtype, **settings)
        trainer = trl.DistillationTrainer(args=config, teacher_model=flags["teacher_model"], **parts)
    for parameter in trainer.model.parameters():
        # peft keeps adapters in fp32; in the model's own type TRL is faster and smaller.
        parameter.data = parameter.data.to(getattr(torch, flags["torch_dtype"]))
    trainer.train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
