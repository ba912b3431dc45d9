"""One trainer's run for gpu.py, which passes the job as JSON. Steps alternate between the workloads."""

import json
import random
import sys
import time
import zlib
from pathlib import Path

import torch
from random_models import create_tokenizer, get_config_values
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, TrainerCallback

# The most tokens in a prompt and in a completion.
WORKLOADS = {"long-prompt": (1536, 256), "long-completion": (128, 1024)}
GROUP_SIZE = 8
STOP_INTERVAL = 500  # one id in this many ends a completion, so lengths are geometric
SPARE_IDS = 271  # of the head, as in Qwen2.5
# TRL's fastest settings of those that were tried, by objective and size. vLLM's memory holds a whole rollout.
PEER_MICRO_BATCHES = {("grpo", "0.5B"): 16, ("grpo", "7B"): 4, ("gkd", "0.5B"): 16, ("grpo", "tiny"): 8}
PEER_VLLM_GIB = {"0.5B": 8, "7B": 30, "tiny": 4}
IS_ON_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if IS_ON_GPU else torch.float32


def create_model(directory: Path, size: str) -> None:
    config = LlamaConfig(**get_config_values(size), eos_token_id=STOP_INTERVAL, max_position_embeddings=4096)
    with torch.device("cuda" if IS_ON_GPU else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    word_count = config.vocab_size - SPARE_IDS
    model.generation_config.eos_token_id = list(range(STOP_INTERVAL, word_count, STOP_INTERVAL))
    model.save_pretrained(directory)
    create_tokenizer(word_count, STOP_INTERVAL).save_pretrained(directory)


def create_rows(schedule: list[str], prompt_count: int, copy_count: int) -> list[dict[str, str]]:
    rng = random.Random(0)
    lengths = [round(rng.uniform(0.75, 1) * WORKLOADS[name][0]) for name in schedule for _ in range(prompt_count)]
    prompts = [" ".join(f"w{rng.randrange(1, STOP_INTERVAL)}" for _ in range(length)) for length in lengths]
    return [{"prompt": prompt} for prompt in prompts for _ in range(copy_count)]


def hash_text(completions, **kwargs):
    return [zlib.crc32(str(text).encode()) / 2**32 for text in completions]


def read_clock() -> float:
    if IS_ON_GPU:
        torch.cuda.synchronize()
    return time.time()


class StepTimer(TrainerCallback):
    """`get_sampler` returns the trainer's object that has `max_completion_length`."""

    def __init__(self, schedule: list[str]) -> None:
        self.schedule, self.steps, self.get_sampler, self.sampling_seconds = schedule, [], None, 0.0

    def on_train_begin(self, args, state, control, **kwargs):
        self.start_step(0)

    def start_step(self, index: int) -> None:
        self.get_sampler().max_completion_length = WORKLOADS[self.schedule[index % len(self.schedule)]][1]
        self.sampling_seconds, self.start_time = 0.0, read_clock()

    def on_log(self, args, state, control, logs, **kwargs):
        if "completions/mean_length" in logs and state.global_step > len(self.steps):
            step = {"workload": self.schedule[len(self.steps)], "end_time": read_clock()}
            step |= {"step": step["end_time"] - self.start_time, "length": logs["completions/mean_length"]}
            self.steps.append(step | {"sampling": logs.get("seconds/sampling", self.sampling_seconds)})
            details = {name: value for name, value in logs.items() if name.startswith(("seconds/", "sampler_gap"))}
            print("STEP", json.dumps(self.steps[-1] | details), flush=True)
            self.start_step(len(self.steps))


def run_swift(job: dict, settings: dict, rows: list[dict[str, str]], timer: StepTimer) -> None:
    """As the command does, with no flag for speed."""
    from swift import rlhf_main
    from swift.callbacks import callbacks_map
    from swift.rewards import orms

    def attach_timer(args, trainer):
        timer.get_sampler = lambda: trainer.rollout
        return timer

    orms["hash"], callbacks_map["timer"] = hash_text, attach_timer
    dataset = Path(job["output_directory"], "rows.jsonl")
    dataset.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = settings | {"rlhf_type": job["objective"], "model": Path(job["models"], job["size"]), "dataset": dataset}
    flags |= {
        "dataset_shuffle": False,
        "callbacks": "timer",
        "per_device_train_batch_size": job["prompts"] * GROUP_SIZE,
    }
    if job["objective"] == "grpo":
        flags |= {"reward_funcs": "hash"}
    else:
        flags |= {"teacher_model": Path(job["models"], "7B"), "lmbda": 1}
    rlhf_main([word for name, value in (flags | job["flags"]).items() for word in (f"--{name}", str(value))])


def run_trl(job: dict, settings: dict, rows: list[dict[str, str]], timer: StepTimer) -> None:
    """In pure bf16, with no gradient checkpointing and no pass for the importance correction."""
    import datasets
    import trl
    from peft import LoraConfig, get_peft_model

    def load_model(size: str):
        return AutoModelForCausalLM.from_pretrained(Path(job["models"], size), dtype=DTYPE, device_map=device)

    device, is_grpo = "cuda" if IS_ON_GPU else "cpu", job["objective"] == "grpo"
    settings = settings | {
        "per_device_train_batch_size": PEER_MICRO_BATCHES[job["objective"], job["size"]],
        "gradient_checkpointing": False,
        "use_liger_kernel": IS_ON_GPU,
        "bf16": False,
        "use_cpu": not IS_ON_GPU,
        "shuffle_dataset": False,
        "disable_tqdm": True,
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": 2048,
    }
    if IS_ON_GPU:
        settings["vllm_gpu_memory_utilization"] = PEER_VLLM_GIB[job["size"]] * 2**30 / torch.cuda.mem_get_info()[1]
    settings |= ({"loss_type": "grpo", "vllm_importance_sampling_correction": False} if is_grpo else {}) | job["flags"]
    settings["gradient_accumulation_steps"] = job["prompts"] * GROUP_SIZE // settings["per_device_train_batch_size"]
    lora = LoraConfig(lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(load_model(job["size"]), lora, autocast_adapter_dtype=False)
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    parts = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer, "callbacks": [timer]}
    if is_grpo:
        trainer = trl.GRPOTrainer(model, hash_text, trl.GRPOConfig(**settings), **parts)
    else:
        trainer = trl.DistillationTrainer(model, load_model("7B"), trl.DistillationConfig(**settings), **parts)

    def generate_timed(*arguments, **options):
        start_time, result = read_clock(), generate(*arguments, **options)
        timer.sampling_seconds += read_clock() - start_time
        return result

    timer.get_sampler, generate = lambda: trainer.vllm_generation, trainer.vllm_generation.generate
    trainer.vllm_generation.generate = generate_timed
    trainer.train()


def run_job(job: dict) -> dict:
    is_grpo = job["objective"] == "grpo"
    if not job["trainer"]:
        for size in [job["size"]] if is_grpo else [job["size"], "7B"]:
            if not (directory := Path(job["models"], size)).exists():
                create_model(directory, size)
        return {}
    timer = StepTimer(list(WORKLOADS) * (job["steps"] + 1))
    settings = {
        "output_dir": job["output_directory"],
        "max_completion_length": max(length for _, length in WORKLOADS.values()),
        "max_steps": len(timer.schedule),
        "temperature": 1.0,
        "learning_rate": 1e-5,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    } | ({"num_generations": GROUP_SIZE, "beta": 0.04} if is_grpo else {"beta": 0.5})
    rows = create_rows(timer.schedule, job["prompts"], 1 if is_grpo else GROUP_SIZE)  # GKD samples each row once
    (run_trl if job["trainer"] == "trl" else run_swift)(job, settings, rows, timer)
    peak_gib = torch.cuda.max_memory_reserved() / 2**30 if IS_ON_GPU else 0
    return {"steps": timer.steps, "peak_gib": peak_gib, "first_step": timer.steps[0]["end_time"] - job["start_time"]}


if __name__ == "__main__":
    given_job = json.loads(sys.argv[1])
    Path(given_job["output_directory"], "result.json").write_text(json.dumps(run_job(given_job)))
