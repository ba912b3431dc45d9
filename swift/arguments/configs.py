"""What each trainer is configured with, and the checks between its flags."""

import json
import math
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from swift.arguments import engine_flags, objective_flags
from swift.arguments.base import CheckedFlags
from swift.arguments.idle import IDLE_RULES
from swift.arguments.parallel_flags import ParallelFlags, check_deepspeed, fsdp_options
from swift.arguments.trainer_flags import (
    BatchFlags,
    OptimiserFlags,
    OutputFlags,
    ResourceFlags,
    SamplingFlags,
    TurnFlags,
)
from swift.utils.errors import UserError
from swift.utils.redaction import redact_flags
from swift.version import __version__

USUAL_STEP_SIZE = 16


@dataclass(kw_only=True)
class TrainerConfig(CheckedFlags, BatchFlags, OptimiserFlags, ResourceFlags, ParallelFlags, OutputFlags):
    """The flags of the training loop."""

    # transformers' DefaultFlowCallback, which decides when to log, evaluate and save, reads these.
    logging_strategy: ClassVar[str] = "steps"
    logging_first_step: ClassVar[bool] = True
    eval_delay: ClassVar[int] = 0
    idle_rules = IDLE_RULES

    def _resolve(self) -> None:
        if self.warmup_ratio and self.warmup_steps:
            raise UserError("Give --warmup_ratio or --warmup_steps, not both.")
        if self.lr_scheduler_type == "constant" and (self.warmup_ratio or self.warmup_steps):
            raise UserError("--lr_scheduler_type constant has no warm-up. Use constant_with_warmup.")
        if self.max_steps == 0:
            raise UserError("--max_steps 0 would train nothing. Use -1 to go by --num_train_epochs.")
        if self.load_best_model_at_end and self.save_strategy == "no":
            raise UserError("--load_best_model_at_end needs checkpoints. Remove --save_strategy no.")
        if self.load_best_model_at_end and self.save_only_model and (self.zero_stage or self.fsdp is not None):
            raise UserError("--load_best_model_at_end needs each process's shard. Remove --save_only_model.")
        self.asks_for_evaluation = self.eval_strategy != "no" and bool(self.eval_strategy or self.eval_steps)
        self._default(
            output_dir="output",
            eval_strategy="epoch" if self.save_strategy == "epoch" and not self.eval_steps else "steps",
            eval_steps=self.save_steps,
        )
        for name in ("logging_steps", "save_steps", "eval_steps"):
            if (steps := getattr(self, name)) >= 1:
                if steps != int(steps):
                    raise UserError(f"--{name} must be a whole number or a share below 1, but is {steps}.")
                setattr(self, name, int(steps))
        self.output_dir = str(Path(self.output_dir).expanduser())
        if self.fsdp is not None:
            if self.deepspeed is not None:
                raise UserError("Give --deepspeed or --fsdp, not both.")
            self.gradient_checkpointing |= fsdp_options(self.fsdp).checkpoints
        if (self.zero_stage or (self.teacher_deepspeed and self.shards_teacher)) and not find_spec("deepspeed"):
            raise UserError("--deepspeed and --teacher_deepspeed need DeepSpeed. Install swift-rlhf[deepspeed].")
        is_reentrant = self.gradient_checkpointing and (self.gradient_checkpointing_kwargs or {}).get("use_reentrant")
        if self.router_aux_loss_coef and is_reentrant:
            raise UserError("--router_aux_loss_coef gets no gradient under use_reentrant. Remove one of them.")

    @property
    def micro_batch_size(self) -> int:
        """Over all processes."""
        return self.per_device_train_batch_size * self.world_size

    @property
    def step_size(self) -> int:
        return self.micro_batch_size * self.gradient_accumulation_steps

    def _check_deepspeed(self) -> None:
        by_flags = {
            "gradient_clipping": ("--max_grad_norm", self.max_grad_norm),
            "train_micro_batch_size_per_gpu": ("--per_device_train_batch_size", self.per_device_train_batch_size),
            "gradient_accumulation_steps": ("its flag", self.gradient_accumulation_steps),
            "train_batch_size": ("the batch flags", self.step_size),
        }
        check_deepspeed(self.deepspeed or {}, by_flags)

    def _default_step_size(self) -> None:
        self._default(gradient_accumulation_steps=math.ceil(USUAL_STEP_SIZE / self.micro_batch_size))

    def to_dict(self) -> dict[str, Any]:
        """Without secrets, because args.json and trackers get it."""
        return redact_flags(asdict(self)) | {"swift_version": __version__}

    def to_json_string(self, **more: Any) -> str:
        return json.dumps(self.to_dict() | more, indent=2, ensure_ascii=False)


@dataclass(kw_only=True)
class SftConfig(TrainerConfig):
    """The flags of SftTrainer."""

    def _resolve(self) -> None:
        TrainerConfig._resolve(self)
        self._default(loss_scale="default")
        self._default_step_size()
        self._check_deepspeed()


@dataclass(kw_only=True)
class DPOConfig(
    TrainerConfig, objective_flags.DivergenceFlags, objective_flags.DPOFlags, objective_flags.ReferenceSyncFlags
):
    """The flags of DPOTrainer."""

    def _resolve(self) -> None:
        TrainerConfig._resolve(self)
        self._default(beta=0.1, loss_type="sigmoid", loss_scale="last_round")
        self._default_step_size()
        self._check_deepspeed()
        _check_loss_type(self.loss_type, "DPO", objective_flags.DPO_LOSSES)
        if not self.beta:
            raise UserError("--beta 0 would give DPO no gradient. Its default is 0.1.")


@dataclass(kw_only=True)
class RLHFConfig(
    TrainerConfig,
    SamplingFlags,
    TurnFlags,
    engine_flags.EngineFlags,
    engine_flags.VllmFlags,
    engine_flags.RemoteFlags,
    objective_flags.DivergenceFlags,
):
    """The flags that GRPO and GKD share."""

    @property
    def lacks_sampler_logprobs(self) -> bool:
        """vLLM gives a log-prob before the temperature or after the filters, and neither is the trainer's."""
        filters = (
            self.top_k > 0,
            self.top_p < 1,
            self.min_p,
            self.repetition_penalty != 1,
            self.structured_outputs_regex,
        )
        return self.use_vllm and any(filters)

    def _resolve(self) -> None:
        TrainerConfig._resolve(self)
        self._default(vllm_mode="server" if self.given("vllm_server_host vllm_server_port *_base_url") else "colocate")
        self._default(**self.turn_defaults())
        engine_flags.rollout_urls(self)
        if self.teacher_model_server:
            engine_flags.teacher_addresses(self.teacher_model_server)
        if self.async_generate and not (self.use_vllm and self.vllm_mode == "server"):
            raise UserError("--async_generate needs a rollout server. Give --use_vllm true --vllm_mode server.")
        is_split = self.use_vllm and self.vllm_mode == "colocate" and self.world_size > 1
        if is_split and self.world_size % self.vllm_tensor_parallel_size:
            raise UserError(f"--vllm_tensor_parallel_size must divide the number of processes, {self.world_size}.")
        if self.structured_outputs_regex and not self.use_vllm:
            raise UserError("The built-in sampler cannot follow --structured_outputs_regex. Give --use_vllm true.")

    def _resolve_rollout_size(self) -> None:
        self._check_deepspeed()
        batch_size = self.micro_batch_size
        if self.generation_batch_size is None:
            self._default(steps_per_generation=self.gradient_accumulation_steps)
            self.generation_batch_size = batch_size * self.steps_per_generation
        self._default(steps_per_generation=math.ceil(self.generation_batch_size / batch_size))
        if self.generation_batch_size != batch_size * self.steps_per_generation:
            raise UserError(
                f"--generation_batch_size {self.generation_batch_size} must be --per_device_train_batch_size "
                f"({self.per_device_train_batch_size}) times the processes ({self.world_size}) times "
                f"--steps_per_generation ({self.steps_per_generation}), which is "
                f"{batch_size * self.steps_per_generation}."
            )


@dataclass(kw_only=True)
class GRPOConfig(
    RLHFConfig,
    objective_flags.AdvantageFlags,
    objective_flags.PolicyLossFlags,
    objective_flags.RewardFlags,
    objective_flags.OffPolicyFlags,
    objective_flags.ReferenceSyncFlags,
    objective_flags.TeacherTermFlags,
    objective_flags.ChordFlags,
):
    """The flags of GRPOTrainer."""

    def _resolve(self) -> None:
        RLHFConfig._resolve(self)
        self._default(beta=0.04, loss_type="grpo", gradient_accumulation_steps=1)
        _check_loss_type(self.loss_type, "GRPO", objective_flags.GRPO_LOSSES)
        if self.eval_temperature == 0 and (self.num_generations_eval or 1) > 1:
            raise UserError("--eval_temperature 0 gives one completion only. Remove --num_generations_eval.")
        self._resolve_rollout_size()
        self._resolve_objective()
        if self.generation_batch_size % self.num_generations:
            raise UserError(
                f"A rollout has {self.generation_batch_size} completions, which do not make whole groups of "
                f"--num_generations {self.num_generations}. Make --per_device_train_batch_size times the processes "
                "times --gradient_accumulation_steps (or --steps_per_generation, if given) a multiple of it."
            )

    def _resolve_objective(self) -> None:
        scale, kl_in_reward = objective_flags.ESTIMATOR_DEFAULTS[self.advantage_estimator]
        epsilon_high = objective_flags.CISPO_CAP if self.loss_type == "cispo" else self.epsilon
        self._default(scale_rewards=scale, kl_in_reward=kl_in_reward, epsilon_high=epsilon_high)
        if self.loss_type == "real":
            self.scale_rewards = "none"
            if self.step_size % self.num_generations:
                raise UserError(
                    "--loss_type real compares whole groups. Make --per_device_train_batch_size times the processes "
                    "times --gradient_accumulation_steps a multiple of --num_generations."
                )
            if self.top_entropy_quantile < 1 or self.rollout_importance_sampling_mode:
                raise UserError(
                    "--loss_type real has no per-token term for --top_entropy_quantile or "
                    "--rollout_importance_sampling_mode to act on. Remove the flag."
                )
        if self.scale_rewards == "gdpo":
            self.kl_in_reward = False
        if self.rollout_importance_sampling_mode and self.lacks_sampler_logprobs:
            raise UserError(
                "--rollout_importance_sampling_mode needs the sampler's unfiltered log-probs, which vLLM does not give "
                "with --top_k, --top_p, --min_p, a penalty or a pattern. Remove one or the other."
            )
        if self.advantage_reweight and self.sdar_loss_coef:
            raise UserError("--advantage_reweight and --sdar_loss_coef are two uses of the teacher. Give one.")


@dataclass(kw_only=True)
class GKDConfig(RLHFConfig, objective_flags.GKDFlags):
    """The flags of GKDTrainer."""

    def _resolve(self) -> None:
        RLHFConfig._resolve(self)
        self._default(beta=0.5)
        self._default_step_size()
        self._resolve_rollout_size()
        if self.teacher_model_server and not self.gkd_logits_topk:
            raise UserError("A teacher's server sends its likeliest tokens only. Give --gkd_logits_topk, such as 20.")
        if self.beta > 1:
            raise UserError(f"--beta must be at most 1 for GKD, but is {self.beta}.")


def _check_loss_type(name: str, objective: str, known: tuple[str, ...]) -> None:
    if name not in known:
        raise UserError(f"--loss_type {name} is not {objective}'s. Use one of: {', '.join(known)}.")
