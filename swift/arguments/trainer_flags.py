"""The flags that trainers read. A default of None on a flag that is not optional is filled in by the configs."""

from dataclasses import dataclass
from typing import Any

from swift.utils.flags import flag

SCHEDULES = (
    "cosine",
    "linear",
    "constant",
    "constant_with_warmup",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
    "inverse_sqrt",
)
TRACKERS = ("tensorboard", "wandb", "swanlab", "mlflow")
CADENCES = ("steps", "epoch", "no")
FAST_KERNELS_HELP = (
    "On a GPU, use the Triton kernels, compiled code and CUDA graphs that agree with their baselines at start-up. "
    "false runs the plain PyTorch baselines."
)


@dataclass(kw_only=True)
class BatchFlags:
    """Batches, counted in completions, or in SFT's rows or DPO's pairs."""

    per_device_train_batch_size: int = flag(1, "Completions in one process's micro-batch.", at_least=1)
    gradient_accumulation_steps: int = flag(
        None, "Micro-batches in an optimiser step. Default: 1 for GRPO, else enough for 16 completions.", at_least=1
    )
    dataset_shuffle: bool = flag(True, "Draw the rows in a new random order in each epoch, and pick #N at random.")
    data_seed: int = flag(42, "Seed of the row order, of #N and of the validation split.", at_least=0)
    loss_scale: str = flag(
        None,
        "Train on every reply (default) or on the last. Default: every one in SFT or with a scheduler or tools.",
        choices=("default", "last_round"),
    )


@dataclass(kw_only=True)
class OptimiserFlags:
    """Optimiser."""

    learning_rate: float | None = flag(None, "Peak learning rate. Default: 1e-4 for LoRA, 1e-5 in full.", at_least=0)
    optim: str = flag("adamw_torch_fused", "The optimiser.", choices=("adamw_torch_fused", "adamw_torch"))
    adam_beta1: float = flag(0.9, "Decay of AdamW's mean gradient.", at_least=0, below=1)
    adam_beta2: float = flag(0.95, "Decay of AdamW's mean squared gradient.", at_least=0, below=1)
    adam_epsilon: float = flag(1e-8, "Added to AdamW's denominator.", above=0)
    weight_decay: float = flag(0.1, "Weight decay of matrices; biases and norms have none.", at_least=0)
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm; 0 for no clipping.", at_least=0)
    lr_scheduler_type: str = flag("cosine", "The learning rate's schedule.", choices=SCHEDULES)
    lr_scheduler_kwargs: dict[str, Any] | None = flag(None, "JSON options of transformers' schedule, such as min_lr.")
    warmup_ratio: float = flag(0.0, "Share of the steps over which the learning rate rises.", at_least=0, at_most=1)
    warmup_steps: int = flag(0, "The same as a number of steps.", at_least=0)
    num_train_epochs: float = flag(3.0, "Passes over the dataset.", above=0)
    max_steps: int = flag(-1, "Optimiser steps. If positive, it replaces --num_train_epochs.", at_least=-1)
    router_aux_loss_coef: float | None = flag(
        None,
        "Weight of the loss that spreads tokens over experts. Default: the model's own if its config has "
        "output_router_logits, else 0.",
        at_least=0,
    )
    seed: int = flag(42, "Seed of sampling and of new weights.", at_least=0, below=2**32)


@dataclass(kw_only=True)
class ResourceFlags:
    """Speed and memory."""

    use_cpu: bool = flag(False, "Run on the CPU even if there is a GPU.")
    gradient_checkpointing: bool = flag(True, "Recompute each layer in the backward pass, to save memory.")
    gradient_checkpointing_kwargs: dict[str, Any] | None = flag(
        None, "JSON options of torch.utils.checkpoint. use_reentrant is false unless set here."
    )
    fp32_updates: bool = flag(
        True, "Sum gradients and updates in fp32. false saves memory, but bf16 then rounds small updates away."
    )
    max_tokens_per_pass: int | None = flag(
        None,
        "Distinct tokens in one forward pass. It changes speed and memory, never the gradient. Default on a GPU: "
        "16384 or the largest group, as far as free memory allows. On a CPU: a quarter more than a padded micro-batch "
        "of two or more rows holds, up to 1024 or the largest group; at least 2048 with gradient checkpointing.",
        at_least=1,
    )
    fast_kernels: bool = flag(True, FAST_KERNELS_HELP)
    share_prefixes: bool = flag(
        True, "Compute shared tokens once. false runs padded rows and model.generate: the same results, more slowly."
    )


@dataclass(kw_only=True)
class OutputFlags:
    """Logs, evaluation and checkpoints."""

    dry_run: bool = flag(False, "Check every row and print what would happen, without loading weights.")
    output_dir: str = flag(None, "Where runs are written. Default: output/MODEL_NAME.")
    add_version: bool = flag(True, "Give each run a new folder, vK-DATE-TIME, inside --output_dir.")
    logging_steps: float = flag(5, "Log step 1 and every so many steps. Below 1, a share of the run.", above=0)
    report_to: list[str] = flag(["tensorboard"], "Where else metrics go.", choices=(*TRACKERS, "none"))
    run_name: str | None = flag(None, "The run's name in a tracker.")
    callbacks: list[str] = flag([], "Names of callbacks that a plugin has put in callbacks_map.")
    save_strategy: str = flag("steps", "When to save. Unless it is no, the last step is saved too.", choices=CADENCES)
    save_steps: float = flag(500, "Save every so many steps. Below 1, a share of the run.", above=0)
    save_total_limit: int | None = flag(None, "Checkpoints to keep. The newest and the best always stay.", at_least=1)
    save_only_model: bool = flag(False, "Leave the optimiser out of checkpoints. They cannot be resumed.")
    resume_from_checkpoint: str | None = flag(
        None,
        "A checkpoint-N folder to continue from, with the same flags. true takes the newest whole one under "
        "--output_dir, which must be of the same experiment, and starts afresh if there is none.",
    )
    eval_strategy: str = flag(
        None,
        "When to evaluate, given validation data. Default: epoch if --save_strategy is, else steps.",
        choices=CADENCES,
    )
    eval_steps: float = flag(None, "Evaluate every so many steps. Default: --save_steps.", above=0)
    metric_for_best_model: str = flag(
        None,
        "The evaluation metric that picks the best checkpoint. Default: reward for GRPO (teacher_kl if it has no "
        "rewards), else loss.",
    )
    greater_is_better: bool | None = flag(
        None, "Whether the best checkpoint has that metric's highest value. Default: true, except for a loss or a KL."
    )
    load_best_model_at_end: bool = flag(False, "After training, load the best checkpoint's weights into the model.")


@dataclass(kw_only=True)
class TurnFlags:
    """Several turns."""

    tools: list[str] = flag([], "Functions that the model may call: names that a plugin has put in tools.")
    tool_timeout: float = flag(60.0, "Seconds after which a call is answered with an error.", above=0)
    max_tool_result_length: int = flag(8000, "Characters after which a result is cut.", at_least=1)
    multi_turn_scheduler: str | None = flag(
        None,
        "What follows each reply: math_tip_trick, thinking_tips_scheduler, gym_scheduler, or a name that a plugin has "
        "put in multi_turns.",
    )
    gym_env: str | None = flag(None, "math_env or a name in envs, for rows whose env_config names no environment.")
    use_gym_env: bool = flag(None, "Reward a trajectory with its environment's total. Default: true with --gym_env.")
    max_turns: int | None = flag(
        None, "Most replies in a trajectory. Default: as many as the context holds.", at_least=1
    )
    completion_length_limit_scope: str = flag(
        "per_round", "What --max_completion_length bounds: a reply, or all together.", choices=("per_round", "total")
    )

    def turn_defaults(self) -> dict[str, Any]:
        is_gym = self.gym_env or self.use_gym_env
        return {"use_gym_env": bool(self.gym_env), "multi_turn_scheduler": "gym_scheduler" if is_gym else None}


@dataclass(kw_only=True)
class SamplingFlags:
    """Sampling."""

    max_completion_length: int = flag(512, "Most tokens in a completion.", at_least=1, alias="max_new_tokens")
    temperature: float = flag(0.9, "Divides the logits, in sampling and in every log-prob of the loss.", above=0)
    top_k: int = flag(-1, "Sample among the k likeliest tokens; -1 or 0 for all.", at_least=-1)
    top_p: float = flag(1.0, "Sample among the likeliest tokens that hold this much probability.", above=0, at_most=1)
    min_p: float = flag(0.0, "Leave out tokens below this share of the top probability.", at_least=0, at_most=1)
    repetition_penalty: float = flag(1.0, "Above 1, tokens that are already in the text are drawn less.", above=0)
    stop_words: list[str] = flag([], "Texts that end a completion. They stay part of it.")
    eval_temperature: float | None = flag(
        None, "The temperature of evaluation's samples; 0 is greedy. Default: --temperature.", at_least=0
    )
    steps_per_generation: int = flag(
        None, "Micro-batches sampled in one rollout. Default: --gradient_accumulation_steps.", at_least=1
    )
    generation_batch_size: int = flag(
        None, "Completions sampled in one rollout: another way to give --steps_per_generation.", at_least=1
    )
    sampler_max_rows: int | None = flag(
        None, "Completions decoded at once, in evaluation too. Default: one rollout's, and at most 256.", above=0
    )
    log_completions: bool = flag(False, "Write prompts, completions and rewards to completions.jsonl, and the report.")
