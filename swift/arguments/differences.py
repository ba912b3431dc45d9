"""Where a run gives other numbers than ms-swift would with the same flags. A dry run lists those that apply."""

from collections.abc import Callable
from typing import Any

_Difference = tuple[Callable[[Any], object], str]

_ALL: list[_Difference] = [
    (
        lambda args: True,
        "The chat template is the tokenizer's own, and ids mean Hugging Face unless you say otherwise.",
    ),
    (lambda args: getattr(args, "torch_dtype", "") == "float32", "float32 does not turn on fp16 mixed precision."),
    (lambda args: getattr(args, "packing", False), "--packing does not put more rows into a step."),
]
_SAMPLING: list[_Difference] = [
    (lambda args: args.top_k <= 0, "There is no top-k. Without vLLM, ms-swift uses the checkpoint's, or 50."),
    (lambda args: args.min_p, "--min_p acts. Without vLLM, ms-swift ignores it."),
    (
        lambda args: getattr(args, "truncation_strategy", "") == "left",
        "A prompt that is cut is trained on as it was cut.",
    ),
]
_GRPO: list[_Difference] = [
    (lambda args: getattr(args, "tuner_type", "") == "lora", "LoRA's dropout is off, so fresh samples have ratio 1."),
    (lambda args: True, "A reward of None stays out of the group's mean, and rewards see columns' original names too."),
    (
        lambda args: (
            args.loss_type in ("dapo", "cispo", "fipo")
            and args.steps_per_generation != args.gradient_accumulation_steps
        ),
        "The loss is divided by the step's tokens. ms-swift divides by the rollout's.",
    ),
    (
        lambda args: args.loss_type in ("bnpo", "real") or args.top_entropy_quantile < 1 or args.sdar_loss_coef,
        "Token counts and the entropy quantile are the whole step's, not each micro-batch's.",
    ),
    (lambda args: args.kl_in_reward and args.beta, "The logged reward is the rewards' own, without the KL taken off."),
    (lambda args: args.loss_type == "cispo" and not args.given("epsilon_high"), "The cap is 5, not 0.2."),
    (
        lambda args: args.dynamic_sample,
        "The last resampled rollout is used too, and rewards are logged before filtering. Length and repetition "
        "penalties do not keep a group.",
    ),
]
_GKD: list[_Difference] = [
    (lambda args: True, "If the teacher's EOS differs from the student's, their stop tokens count as one event."),
    (lambda args: args.gradient_accumulation_steps > 1, "The loss is the mean over the step's tokens, not of means."),
]
_DPO: list[_Difference] = [
    (lambda args: getattr(args, "tuner_type", "") == "lora", "LoRA's dropout is off."),
    (lambda args: args.ld_alpha < 1, "--ld_alpha weights the reference's tokens too."),
    (lambda args: args.rpo_alpha, "The cross-entropy is the mean over the step's tokens, not of means."),
]
_REFERENCE: list[_Difference] = [
    (
        lambda args: args.beta and args.given("adapters") and not args.given("ref_model ref_adapters"),
        "The reference is the model with --adapters, not the base model alone.",
    ),
]
_BY_OBJECTIVE = {"GRPO": _SAMPLING + _GRPO + _REFERENCE, "GKD": _SAMPLING + _GKD, "DPO": _DPO + _REFERENCE, "SFT": []}


def differences(args: Any, objective: str) -> list[str]:
    return [text for applies, text in _ALL + _BY_OBJECTIVE[objective] if applies(args)]
