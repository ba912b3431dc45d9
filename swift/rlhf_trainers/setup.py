"""Setting GRPO or GKD up: the checks that need no weights, then the models, then the sampler."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, ClassVar

from swift.arguments import RLHFConfig
from swift.infer_engine.chat_engine import DEFAULT_MAX_ROWS
from swift.infer_engine.protocol import ReplicaEngine
from swift.model.loading import ModelSource, context_length, origin_of, shortest
from swift.model.origin import sees_images
from swift.model.vocabulary import check_vllm_vocabulary
from swift.parallel.world import make_current
from swift.rl_core.data import OnPolicySample
from swift.rl_core.requests import at_temperature
from swift.rlhf_trainers.advisors import Advisor, check_advisor, check_is_model, local_teacher
from swift.rlhf_trainers.base import SampleTrainer
from swift.rlhf_trainers.completion_log import CompletionLog
from swift.rlhf_trainers.engines import check_engine, check_tied_weights, start_colocated
from swift.rlhf_trainers.remote_teachers import RemoteTeachers
from swift.rlhf_trainers.rollouts import build_rollout, build_scheduler, sampling_params, turn_rules, with_tools
from swift.rlhf_trainers.samplers import BuiltInSampler, Sampler, SyncedSampler
from swift.rlhf_trainers.stop_event import select_merged_stop_ids
from swift.rollout.prompts import ROWS_TOKENISED, PromptEncoder
from swift.rollout.tools import Tool, schema_of
from swift.utils.errors import UserError
from swift.utils.logger import get_logger


class RLHFSetup(SampleTrainer):
    sample_class: ClassVar[type[OnPolicySample]]
    default_truncation: ClassVar[str]
    args: RLHFConfig
    uses_responses = False
    teacher_top_k = 0  # how many likeliest tokens a remote teacher is asked for
    ref_adapter_name: str | None = None
    teacher: Advisor | None = None
    merged_stop_ids: Sequence[int] = ()  # empty if the student and the teacher stop at the same tokens
    remote_teachers: RemoteTeachers | None = None

    def prepare_data(
        self,
        model: ModelSource,
        teacher_model: ModelSource | None,
        train_dataset: Iterable[Any],
        eval_dataset: Iterable[Any] | None,
        tools: Sequence[Tool],
    ) -> None:
        """Everything that can be checked without weights."""
        self._tool_names = [*(schema_of(tool)["function"]["name"] for tool in tools), *self.args.tools]
        self.template, tools = with_tools(self.template, tools, self.args.tools)
        args, template = self.args, self.template
        if teacher_model is not None:
            check_is_model(teacher_model)
        if args.use_vllm:
            check_vllm_vocabulary(model)
        self.read_rows(train_dataset, eval_dataset)
        self.has_teacher_views = any(row.get("teacher_prompt") for row in self.train_dataset.sample())
        is_teacher_blind = args.teacher_model_server or (
            teacher_model is not None and not sees_images(teacher_model.config)
        )
        if self.has_images and template.picture_reader and is_teacher_blind:
            raise UserError("The teacher cannot see the rows' images. Give a vision-language model as --teacher_model.")
        teacher_eos_ids = check_advisor(None if teacher_model is model else teacher_model, "teacher", template, model)
        self.scheduler = build_scheduler(args, template, tools, self.checked_rows())
        args.loss_scale = args.loss_scale or ("default" if self.scheduler else "last_round")
        if not self.scheduler:
            self.report_idle("There is no scheduler, environment or tool.", "max_turns completion_length_limit_scope")
        if not tools:
            self.report_idle("There are no tools.", "tool_timeout max_tool_result_length")
        # A scheduler may bring images that no row has.
        self.may_see = bool(template.picture_reader and (self.has_images or (self.scheduler and not is_teacher_blind)))
        if args.teacher_model_server:
            if teacher_model is not None:
                raise UserError("Give --teacher_model_server or a local teacher, not both.")
            self.remote_teachers = RemoteTeachers(args, self.teacher_top_k, self.checked_rows())
        self.has_teacher = teacher_model is not None or self.has_teacher_views or bool(self.remote_teachers)
        readers = [source for source in (model, teacher_model) if source is not None]
        context = shortest(*(context_length(source.config) for source in readers))
        truncation = template.truncation_strategy or self.default_truncation
        encoder = PromptEncoder(
            template, self.sample_class, truncation, args.max_completion_length, context, self.has_teacher
        )
        encoder.loss_scale = args.loss_scale
        if args.use_vllm and args.vllm_mode == "colocate":
            encoder.sampler_length = args.vllm_max_model_len
        self.check_rows(encoder, ", or give --lmbda 1")
        self.sampling = sampling_params(args, template, readers, self.may_see)
        if teacher_eos_ids:
            self._merge_stop_ids(model, teacher_eos_ids)
        self.completions = CompletionLog(template, args.log_completions)
        self._pending: list[Any] = []  # sampled, and not yet trained on

    def prepare_models(
        self, model: ModelSource, teacher_model: ModelSource | None, teacher_adapter_name: str | None
    ) -> None:
        args = self.args
        self._servers = check_engine(args, model, self.template, self.has_images) if args.use_vllm else None
        if self._servers:
            self.encoder.sampler_length = self._servers.info().context_length
        if self.remote_teachers:
            self.encoder.context_length = shortest(
                self.encoder.context_length, self.remote_teachers.connect(self.template)
            )
            for eos_ids in self.remote_teachers.eos_token_ids:
                self._merge_stop_ids(model, eos_ids)
        self._origin = origin_of(model)
        self.prepare_policy(model)
        if args.use_vllm:
            check_tied_weights(self.policy.weights.outline)
        if self.has_teacher and not self.remote_teachers:
            source = self.model if teacher_model is model else teacher_model
            self.teacher = local_teacher(self, source, teacher_adapter_name)
        if not (self.teacher and self.teacher.is_separate and self.device.type != "cpu"):
            self.report_idle("No separate teacher is on a GPU.", "offload_teacher_model")
        if not (self.teacher and self.teacher.is_separate):
            self.report_idle("There is no separate teacher.", "teacher_deepspeed")

    def prepare_training(self) -> None:
        super().prepare_training()
        args = self.args
        if args.use_vllm:
            engine = self._servers or self._start_colocated()
            text = self.template.encode(next(self.train_dataset.sample(ROWS_TOKENISED)))["input_ids"]
            self.sampler: Sampler = SyncedSampler(engine, self.policy, self.backend, self.passes, args, text)
        else:
            rows = args.sampler_max_rows or min(
                math.ceil(args.generation_batch_size / self.world.size), DEFAULT_MAX_ROWS
            )
            self.sampler = BuiltInSampler(self.policy, rows, self.world)
        is_brief = args.vllm_mode == "colocate" if args.use_vllm else self.policy.uses_tree
        rules = turn_rules(args, self.template, self.sampling, self.encoder.sampling_context, self.may_see)
        eval_rules = replace(rules, params=at_temperature(self.sampling, args.eval_temperature))
        self.rollout, self.eval_rollout = (
            build_rollout(self.sampler, self.scheduler, own, self.world, self.device, is_brief, args.loss_scale)
            for own in (rules, eval_rules)
        )
        self._updater = ThreadPoolExecutor(1, initializer=make_current, initargs=(self.device,))

    def _merge_stop_ids(self, model: ModelSource, teacher_eos_ids: set[int] | None) -> None:
        if stop_ids := select_merged_stop_ids(model, teacher_eos_ids, self.template):
            self.merged_stop_ids = sorted({*self.merged_stop_ids, *stop_ids})
            self.sampling = replace(self.sampling, stop_ids=self.sampling.stop_ids.union(stop_ids))
            get_logger().info("The stop tokens %s count as one event for the teacher.", self.merged_stop_ids)

    def _needed_for_inference(self) -> dict[str, Any]:
        return super()._needed_for_inference() | {"tool_names": self._tool_names}

    def _start_colocated(self) -> ReplicaEngine:
        args, context, max_length = self.args, self.encoder.sampling_context, self.template.max_length
        longest = max_length + args.max_completion_length if max_length and not self.scheduler else None
        length = shortest(context, longest) if longest or args.vllm_max_model_len else None
        engine = start_colocated(args, self._origin, self.policy, self.backend, length)
        fitted = shortest(*self.world.gather(engine.info().context_length))
        if not length and shortest(context, fitted) != context:
            get_logger().warning(
                "vLLM's memory holds a context of %d tokens, which now bounds a prompt and its completion. For more, "
                "raise --vllm_gpu_memory_utilization.",
                fitted,
            )
            self.encoder.sampler_length = fitted
        return engine
