"""The way of sampling that the flags ask for, in training and in inference: settings, scheduler and rollout."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from swift.arguments import InferArguments, RLHFConfig
from swift.dataset.messages import structured
from swift.dataset.rows import Row
from swift.infer_engine.protocol import Engine
from swift.model.loading import ModelSource, end_of_sequence_ids
from swift.parallel.world import World, make_current
from swift.rewards.math_check import check_solution
from swift.rl_core.interaction import MultiTurnScheduler
from swift.rl_core.requests import Generation, SamplingParams, StopWords, at_temperature
from swift.rlhf_trainers.samplers import Sampler
from swift.rollout.gym_env import registered_env
from swift.rollout.multi_turn import GYMScheduler, MathTipsScheduler, ThinkingModelTipsScheduler, multi_turns
from swift.rollout.single_turn import SingleTurnRollout
from swift.rollout.tools import Tool, ToolScheduler, schema_of
from swift.rollout.tools import tools as registered_tools
from swift.rollout.trajectories import MultiTurnRollout
from swift.rollout.trajectory import SchedulerEngine, TurnRules
from swift.template import Template
from swift.template.transcript import check_turn_separators
from swift.utils.errors import UserError, registered

Flags = RLHFConfig | InferArguments
Rollout = SingleTurnRollout | MultiTurnRollout


def sampling_params(args: Flags, template: Template, readers: Sequence[ModelSource], may_see: bool) -> SamplingParams:
    # With the teacher's EOS too: a student that learns to end as its teacher does must then stop.
    stop_ids = frozenset(template.stop_ids.union(*map(end_of_sequence_ids, readers)))
    if may_see and template.picture_reader:  # as an input, a sampled placeholder would want an image
        stop_ids |= {template.picture_reader.token_id}
    if not all(args.stop_words):
        raise UserError("An empty text in --stop_words would end every completion at once. Remove it.")
    stop_words = StopWords(tuple(args.stop_words), template.decode) if args.stop_words else None
    filters = {name: getattr(args, name) for name in ("top_k", "top_p", "min_p", "repetition_penalty")}
    params = SamplingParams(stop_ids=stop_ids, stop_words=stop_words, regex=args.structured_outputs_regex, **filters)
    return at_temperature(params, args.temperature)


def turn_rules(
    args: Flags, template: Template, params: SamplingParams, context: int | None, may_see: bool
) -> TurnRules:
    is_total = args.completion_length_limit_scope == "total"
    return TurnRules(template, params, args.max_completion_length, is_total, context, may_see)


def build_rollout(
    sampler: Sampler | Engine,
    scheduler: MultiTurnScheduler | None,
    rules: TurnRules,
    world: World,
    device: torch.device,
    is_brief: bool,
    loss_scale: str = "default",
) -> Rollout:
    """`is_brief` says that the sampler's `advance` returns within moments."""

    def advance(*arguments: Any) -> dict[str, Generation]:
        make_current(device)  # this may run in a thread of its own
        return sampler.advance(*arguments)

    if scheduler:
        is_inline = is_brief and device.type == "cpu"
        return MultiTurnRollout(scheduler, advance, rules, world, loss_scale == "default", is_inline)
    length, context = rules.max_completion_length, rules.context_length
    return SingleTurnRollout(sampler.generate, rules.template, rules.params, length, context)


def with_tools(template: Template, given: Sequence[Tool], names: Sequence[str]) -> tuple[Template, list[Tool]]:
    tools = [*given, *(registered(name, registered_tools, "tools", "tools") for name in names)]
    return replace(template, tools=tuple(map(schema_of, tools))) if tools else template, tools


def build_scheduler(
    args: Flags, template: Template, tools: Sequence[Tool], rows: Iterable[Row]
) -> MultiTurnScheduler | None:
    if not (tools or args.multi_turn_scheduler):
        return None
    if tools and args.multi_turn_scheduler:
        raise UserError("Tools have a scheduler of their own. Give them, or --multi_turn_scheduler or --gym_env.")
    if args.use_vllm and args.vllm_mode == "colocate" and min(args.world_size, args.vllm_tensor_parallel_size) > 1:
        raise UserError("Processes that share a colocated engine cannot run turns apart. Give --vllm_mode server.")
    check_turn_separators(template)
    engine = SchedulerEngine(template)
    if not args.multi_turn_scheduler:
        return ToolScheduler(engine, args.max_turns, tools, args.tool_timeout, args.max_tool_result_length)
    kind = registered(args.multi_turn_scheduler, multi_turns, "multi_turn_scheduler", "multi_turns")
    if hasattr(kind, "async_infer"):
        raise UserError(
            f"--multi_turn_scheduler {args.multi_turn_scheduler} overrides async_infer, which is never called here. "
            "Move its logic to `run`, which handles one trajectory."
        )
    options = {"gym_env": args.gym_env} if args.gym_env else {}
    scheduler = kind(infer_engine=engine, max_turns=args.max_turns, **options)
    scheduler.infer_engine = engine  # its __init__ may not have passed that on
    for row in rows if kind in (GYMScheduler, MathTipsScheduler, ThinkingModelTipsScheduler) else ():
        try:
            _check_row(row, kind, args)
        except UserError as error:
            raise UserError(f"{row.origin}: {error}") from error
    return scheduler


def _check_row(row: Row, kind: type, args: Flags) -> None:
    needs_solution = True
    if kind is GYMScheduler:
        name = structured(row.get("env_config") or {}, "env_config", dict).get("name") or args.gym_env
        needs_solution = registered_env(name) and name == "math_env"
    if needs_solution and row.get("solution") is None:
        raise UserError("it has no solution column to check answers against. Rename one with --columns.")
    if needs_solution:
        check_solution(row["solution"])
