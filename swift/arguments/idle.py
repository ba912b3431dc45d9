"""When a flag has no effect, and why. The log says so, because no flag is ignored in silence."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from swift.arguments import objective_flags as groups
from swift.arguments.base import IdleRule
from swift.arguments.engine_flags import EngineFlags, RemoteFlags, VllmFlags
from swift.arguments.pipeline_flags import (
    ChordDataFlags,
    LoraFlags,
    NeedlessFlags,
    ReferenceFlags,
    RewardSourceFlags,
    TeacherFlags,
)
from swift.arguments.trainer_flags import SamplingFlags, TurnFlags


def flag_names(*flag_groups: Any) -> str:
    return " ".join(item.name for group in flag_groups for item in fields(group))


def _lacks_reward(name: str) -> Callable[[Any], object]:
    return lambda args: hasattr(args, "reward_funcs") and name not in args.reward_funcs and not args.external_plugins


def _is(*kinds: str) -> Callable[[Any], object]:
    return lambda args: getattr(args, "rlhf_type", "") in kinds


def always_idle(group: Any) -> list[IdleRule]:
    """For flags whose help is the reason."""
    return [IdleRule(item.name, lambda args: True, item.metadata["help"]) for item in fields(group)]


_GRPO_ONLY = flag_names(
    *(groups.AdvantageFlags, groups.PolicyLossFlags, groups.RewardFlags, groups.OffPolicyFlags),
    *(groups.TeacherTermFlags, groups.ChordFlags, ChordDataFlags, RewardSourceFlags),
)
_ON_POLICY = flag_names(SamplingFlags, TurnFlags, EngineFlags, VllmFlags, RemoteFlags, TeacherFlags)
_COLOCATED = f"{flag_names(VllmFlags)} sleep_level offload_model offload_optimizer"
_ROLLOUT_SERVER = "vllm_server_host vllm_server_port vllm_server_base_url"
_SYNC = flag_names(groups.ReferenceSyncFlags)

REWARD_RULES = [
    IdleRule("cosine_*", _lacks_reward("cosine"), "Only the cosine reward uses it."),
    IdleRule("repetition_n_grams repetition_max_*", _lacks_reward("repetition"), "Only the repetition reward uses it."),
    IdleRule("soft_*", _lacks_reward("soft_overlong"), "Only the soft_overlong reward uses it."),
]
IDLE_RULES = [
    *always_idle(NeedlessFlags),
    IdleRule(flag_names(groups.GKDFlags), _is("grpo", "dpo"), "Only GKD uses it."),
    IdleRule(flag_names(groups.DPOFlags), _is("grpo", "gkd"), "Only DPO uses it."),
    IdleRule(_GRPO_ONLY, _is("gkd", "dpo"), "Only GRPO uses it."),
    IdleRule(f"{flag_names(ReferenceFlags)} {_SYNC} loss_type", _is("gkd"), "Only GRPO and DPO use it."),
    IdleRule(_ON_POLICY, _is("dpo"), "DPO samples nothing and has no teacher."),
    IdleRule("lora_dropout", _is("grpo", "gkd", "dpo"), "Dropout is off, so that log-probs can be compared."),
    IdleRule(flag_names(LoraFlags), lambda args: args.tuner_type == "full" or args.adapters, "No new adapter is made."),
    IdleRule("freeze_*", lambda args: args.adapters, "The adapter decides what is trained."),
    IdleRule("freeze_*", lambda args: args.target_regex and args.tuner_type == "lora", "--target_regex decides."),
    IdleRule("target_modules", lambda args: args.target_regex, "--target_regex replaces it."),
    IdleRule("agent_template", lambda args: args.agent_template == "hermes", "The chat template writes the tools."),
    IdleRule("bnb_4bit_*", lambda args: args.quant_bits != 4, "--quant_bits is not 4."),
    IdleRule("teacher_model_revision", lambda args: not args.teacher_model, "There is no --teacher_model."),
    IdleRule("gradient_checkpointing_kwargs", lambda args: not args.gradient_checkpointing, "Checkpointing is off."),
    IdleRule("gradient_checkpointing", lambda args: args.gradient_checkpointing, "The JSON of --fsdp turns it on."),
    IdleRule("deepspeed", lambda args: not args.zero_stage, "Stage 0 shards nothing, which needs no DeepSpeed."),
    IdleRule("fp32_updates", lambda args: args.zero_stage, "DeepSpeed always updates in fp32."),
    IdleRule("ddp_timeout", lambda args: args.world_size == 1, "There is one process."),
    IdleRule("offload_teacher_model", lambda args: args.shards_teacher, "A sharded teacher has zero3_offload."),
    IdleRule("num_train_epochs", lambda args: args.max_steps > 0, "--max_steps replaces it."),
    IdleRule("split_dataset_ratio", lambda args: args.val_dataset, "--val_dataset is the validation data."),
    IdleRule(
        "top_k top_p min_p repetition_penalty stop_words response_prefix log_completions sampler_max_rows use_vllm "
        "vllm_mode eval_temperature async_generate multi_turn_scheduler *gym_env max_turns",
        lambda args: getattr(args, "rlhf_type", "gkd") == "gkd" and getattr(args, "lmbda", None) == 0,
        "--lmbda 0 never samples.",
    ),
    IdleRule(
        f"{_COLOCATED} {_ROLLOUT_SERVER} vllm_mode max_sync_gap", lambda args: not args.use_vllm, "--use_vllm is false."
    ),
    IdleRule(
        _COLOCATED, lambda args: args.vllm_mode == "server", "vLLM runs in the server, with that command's flags."
    ),
    IdleRule(
        "offload_model offload_optimizer",
        lambda args: args.zero_stage or args.shards_weights,
        "What is sharded is offloaded by zero2_offload, zero3_offload or fsdp2_offload.",
    ),
    IdleRule(_ROLLOUT_SERVER, lambda args: args.vllm_mode == "colocate", "--vllm_mode is colocate."),
    IdleRule("vllm_server_host vllm_server_port", lambda args: args.vllm_server_base_url, "The base URL replaces it."),
    IdleRule(
        "vllm_server_timeout server_request_timeout",
        lambda args: not (args.teacher_model_server or (args.use_vllm and args.vllm_mode == "server")),
        "There is no server.",
    ),
    IdleRule("teacher_tag_key", lambda args: not args.teacher_model_server, "There is no --teacher_model_server."),
    IdleRule("sampler_max_rows", lambda args: args.use_vllm, "vLLM has --vllm_max_num_seqs."),
    IdleRule(
        "log_rollout_offpolicy_metrics", lambda args: args.lacks_sampler_logprobs, "vLLM's log-probs are filtered."
    ),
    IdleRule("sft_alpha", lambda args: args.lmbda == 1, "--lmbda 1 never uses the dataset's responses."),
    IdleRule(
        f"{flag_names(ReferenceFlags)} {_SYNC} kl_in_reward",
        lambda args: args.beta == 0,
        "--beta 0 needs no reference.",
    ),
    IdleRule("ref_model_sync_steps ref_model_mixup_alpha", lambda args: not args.sync_ref_model, "Syncing is off."),
    IdleRule("kl_in_reward", lambda args: args.scale_rewards == "gdpo", "gdpo keeps the KL in the loss."),
    IdleRule("advantage_estimator", lambda args: args.scale_rewards == "gdpo", "gdpo is an estimator of its own."),
    IdleRule(
        "max_resample_times dynamic_sample_rewards", lambda args: not args.dynamic_sample, "--dynamic_sample is false."
    ),
    IdleRule("scale_rewards importance_sampling_level", lambda args: args.loss_type == "real", "real fixes it."),
    IdleRule("epsilon delta", lambda args: args.loss_type == "cispo", "cispo has only the cap --epsilon_high."),
    IdleRule("epsilon* delta", lambda args: args.loss_type in ("sapo", "real"), "This --loss_type does not clip."),
    IdleRule("tau_*", lambda args: args.loss_type != "sapo", "Only --loss_type sapo uses it."),
    IdleRule("fipo_*", lambda args: args.loss_type != "fipo", "Only --loss_type fipo uses it."),
    IdleRule("real_tau", lambda args: args.loss_type != "real", "Only --loss_type real uses it."),
    IdleRule(
        "rollout_importance_sampling_threshold",
        lambda args: not args.rollout_importance_sampling_mode,
        "There is no --rollout_importance_sampling_mode.",
    ),
    IdleRule("teacher_kl_coef", lambda args: args.advantage_reweight or args.sdar_loss_coef, "RLSD or SDAR is on."),
    IdleRule("rlsd_*", lambda args: not args.advantage_reweight, "There is no --advantage_reweight rlsd."),
    IdleRule("sdar_gate_beta", lambda args: not args.sdar_loss_coef, "--sdar_loss_coef is 0."),
    IdleRule("label_smoothing", lambda args: args.loss_type not in ("sigmoid", "robust"), "This loss has none."),
    IdleRule("discopop_tau", lambda args: args.loss_type != "discopop", "Only --loss_type discopop uses it."),
    IdleRule("run_name", lambda args: set(args.report_to) <= {"tensorboard", "none"}, "No tracker names runs."),
    *REWARD_RULES,
]
