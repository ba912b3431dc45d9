"""The checks on what GRPO is to learn from, which need the rewards and the rows as well as the flags."""

from collections.abc import Sequence
from typing import Any

from swift.arguments import GRPOConfig, InferArguments
from swift.dataset.row_sets import RowSet
from swift.model.loading import ModelSource
from swift.rewards.callers import FunctionReward, ModelReward
from swift.rewards.math_check import check_solution
from swift.rewards.orm import gym_reward, uses_math_checker
from swift.rewards.scoring import Reward, build_rewards
from swift.rlhf_trainers.advisors import check_is_model
from swift.template import Template
from swift.utils.errors import UserError
from swift.utils.logger import get_logger


def rewards_for(
    args: GRPOConfig | InferArguments, functions: Any, models: Any, templates: Any, rows: list[RowSet], has_images: bool
) -> list[Reward]:
    """`functions`, `models` and `templates` are each one, several or None."""
    judges = _reward_models(_as_list(models), args.reward_model_plugin, _as_list(templates))
    for judge in judges:
        if has_images and not judge.sees_images:
            get_logger().warning("The reward model %s reads the text alone, and not the rows' images.", judge.name)
    rewards = build_rewards(_as_list(functions), judges, args, *(own.sample() for own in rows))
    if any(isinstance(reward, FunctionReward) and uses_math_checker(reward.function) for reward in rewards):
        _check_solutions(rows)
    return rewards + ([FunctionReward(gym_reward, args, has_text_prompts=True)] if args.use_gym_env else [])


def _check_solutions(row_sets: list[RowSet]) -> None:
    for row in (row for rows in row_sets for row in rows.sample() if row.get("solution") is not None):
        try:
            check_solution(row["solution"])
        except UserError as error:
            raise UserError(f"{row.origin}: {error}") from error


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _reward_models(
    sources: Sequence[ModelSource], plugins: Sequence[str], templates: Sequence[Template]
) -> list[ModelReward]:
    for name, values in {"reward_model_plugin": plugins, "reward_template": templates}.items():
        if values and len(values) != len(sources):
            raise UserError(f"--{name} needs one value for each of the {len(sources)} reward models.")
    for source in sources:
        check_is_model(source)
    return [
        ModelReward(source, plugins[index] if plugins else "default", templates[index] if templates else None)
        for index, source in enumerate(sources)
    ]


def check_signals(args: GRPOConfig, has_rewards: bool, has_teacher: bool) -> None:
    """Refuses a run that would learn nothing, or in which a flag could not do as it says."""
    if not (has_rewards or (has_teacher and (args.teacher_kl_coef or args.sdar_loss_coef))):
        raise UserError(
            "GRPO has nothing to learn from. Give --reward_funcs, --reward_model, or a --teacher_model with "
            "--teacher_kl_coef above 0."
        )
    compares_rewards = _given(
        dynamic_sample=args.dynamic_sample,
        advantage_reweight=args.advantage_reweight,
        scale_rewards=args.scale_rewards == "gdpo",
    )
    if compares_rewards and not has_rewards:
        raise UserError(f"{compares_rewards} works on rewards. Give --reward_funcs or --reward_model.")
    if args.num_generations < 2 and (compares_rewards or not has_teacher):
        raise UserError("--num_generations must be at least 2, for a prompt's completions to be compared.")
    if args.num_generations < 2 and args.kl_in_reward and args.beta:
        raise UserError("With --num_generations 1, a KL in the reward would cancel out. Give --kl_in_reward false.")
    if args.num_generations < 2 and has_rewards:
        get_logger().warning("With --num_generations 1 the rewards are only logged. The teacher alone is learnt from.")
    if not has_teacher and (
        flag := _given(advantage_reweight=args.advantage_reweight, sdar_loss_coef=args.sdar_loss_coef)
    ):
        raise UserError(f"{flag} needs a teacher. Give --teacher_model, or a teacher_prompt column.")
    by_completion = _given(
        loss_type=args.loss_type in ("real", "fipo"),
        off_policy_sequence_mask_delta=args.off_policy_sequence_mask_delta is not None,
    )
    if has_teacher and by_completion:
        raise UserError(
            f"{by_completion} as given needs one advantage for each completion, but --teacher_model or a "
            "teacher_prompt column gives each token its own. Remove one of them."
        )


def _given(**flags: Any) -> str | None:
    return next((f"--{name}" for name, value in flags.items() if value), None)
