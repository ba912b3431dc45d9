"""GRPO: a prompt's completions are rewarded, and the policy moves toward the better ones."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swift.arguments import GRPOConfig
from swift.model.loading import ModelSource
from swift.rewards.callers import RewardLike
from swift.rl_core.advantages import Floats
from swift.rl_core.data import GRPOSample, OnPolicySample, by_group
from swift.rl_core.evaluation import reported_ks
from swift.rl_core.losses import reference_kl
from swift.rl_core.objective import GRPOObjective
from swift.rlhf_trainers.advisors import Advisor, check_advisor
from swift.rlhf_trainers.base import template_for
from swift.rlhf_trainers.chord import Chord
from swift.rlhf_trainers.dry_run import describe_rows, reward_preview
from swift.rlhf_trainers.grpo_setup import check_signals, rewards_for
from swift.rlhf_trainers.grpo_update import GRPOUpdate
from swift.rlhf_trainers.mixin import RLHFTrainerMixin
from swift.rlhf_trainers.reference import ReferenceMixin
from swift.rlhf_trainers.reward_board import RewardBoard
from swift.rlhf_trainers.stop_event import score_stop_events
from swift.rlhf_trainers.utils import teacher_view
from swift.template import Template
from swift.trainers.metrics import Metrics
from swift.utils.logger import get_logger

FIRST_KL_TO_WARN = 0.01  # per token; rounding in bf16 stays well below it


class GRPOTrainer(ReferenceMixin, RLHFTrainerMixin):
    """Trains `model`, a transformers or peft model, in place.

    The reference is `ref_model`; or the peft model's adapter `ref_adapter_name`; or else the model as it is now.
    A teacher is given as it is to GKDTrainer.
    """

    objective = "GRPO"
    sample_class = GRPOSample
    default_truncation = "left"
    args: GRPOConfig

    def __init__(
        self,
        model: ModelSource,
        ref_model: ModelSource | None = None,
        reward_model: ModelSource | Sequence[ModelSource] | None = None,
        reward_funcs: RewardLike | Sequence[RewardLike] | None = None,
        *,
        args: GRPOConfig,
        train_dataset: Iterable[Any],
        eval_dataset: Iterable[Any] | None = None,
        template: Template | None = None,
        callbacks: Sequence[Any] = (),
        ref_adapter_name: str | None = None,
        reward_template: Template | Sequence[Template] | None = None,
        teacher_model: ModelSource | None = None,
        teacher_adapter_name: str | None = None,
        chord_sft_dataset: Iterable[Any] | None = None,
        tools: Sequence[Callable[..., Any]] = (),
    ) -> None:
        super().__init__(args, template_for(model, template), callbacks, can_evaluate=eval_dataset is not None)
        args = self.args  # the trainer's own copy, in which prepare_data resolves more defaults
        self.group_size, self.num_iterations = args.num_generations, args.num_iterations
        self.ref_adapter_name = ref_adapter_name
        self.prepare_data(model, teacher_model, train_dataset, eval_dataset, tools)
        check_advisor(ref_model if args.beta else None, "reference", self.template, model)
        rewards = rewards_for(
            self.args, reward_funcs, reward_model, reward_template, self.row_sets, has_images=self.has_images
        )
        self.board = RewardBoard(rewards, args, self.world, is_only_signal=not self.has_teacher)
        check_signals(args, bool(rewards), self.has_teacher)
        self._eval_size = args.num_generations_eval or (1 if args.eval_temperature == 0 else self.group_size)
        by_rewards = ["reward", *(f"rewards/{reward.name}/mean" for reward in rewards)]
        by_rewards += [f"pass@{k}" for k in reported_ks(self._eval_size)]
        self.choose_best_metric(by_rewards if rewards else ["teacher_kl"])
        self.chord = (
            None
            if chord_sft_dataset is None
            else Chord(chord_sft_dataset, args, self.encoder, self.max_steps, self.is_format1)
        )
        if not self.chord:
            self.report_idle("There is no --chord_sft_dataset.", "chord_*")
        if not self.has_teacher:
            self.report_idle("There is no teacher.", "teacher_kl_coef")
        if not args.dry_run:
            with self.taking_reference(model, ref_model):
                self.prepare_models(model, teacher_model, teacher_adapter_name)
            self.board.load(self.device)
            self.prepare_training()

    def sample_rollout(self) -> list[GRPOSample]:
        samples = self._rewarded_rollout()
        self.board.watch(samples)
        if self.remote_teachers:
            _store(samples, "teacher_logprobs", self._teacher_logprobs(samples, self.metrics))
        return samples

    def prepare_rollout(self, samples: list[GRPOSample], outlives_step: bool) -> list[GRPOSample]:
        args = self.args
        penalties = self._kl_penalties(samples, outlives_step) if self.reference and args.kl_in_reward else 0.0
        advantages = self.board.advantages(samples, penalties, args)
        self.completions.annotate(samples, {"advantages": advantages.tolist()})
        has_kl_term = self.reference is not None and not args.kl_in_reward
        for members in by_group(samples):
            teaches = has_kl_term or self.has_teacher or bool(advantages[members].any())
            for index in members:
                sample = samples[index]
                sample.advantages = float(advantages[index])
                sample.has_gradient = teaches and not (args.overlong_filter and sample.is_truncated)
        trained = [sample for sample in samples if sample.has_gradient]
        if outlives_step and self._takes_old_from_sampler:
            for sample in trained:  # moved, or the sampler would seem to have no gap from the trainer
                sample.old_logprobs, sample.rollout_logprobs = sample.sampler_logprobs, []
        if outlives_step and any(sample.old_logprobs is None for sample in trained):
            _store(trained, "old_logprobs", self.logprobs(trained, None, "old_policy"))
        if has_kl_term:
            _store(trained, "ref_logprobs", self.logprobs(trained, self.reference, "reference"))
        if self.teacher:
            _store(trained, "teacher_logprobs", self._teacher_logprobs(trained, self.metrics))
        if self.merged_stop_ids:
            # The loss subtracts the policy's log-prob of the token, and must be left with the events' log-ratio.
            for sample, token, event in zip(trained, *self._score_own_events(trained, self.metrics), strict=True):
                sample.teacher_logprobs = (token - event).numpy() + sample.teacher_logprobs
        return samples

    def backward(self, samples: list[GRPOSample]) -> None:
        step, metrics = self.state.global_step, self.metrics
        mu = self.chord.mu(step) if self.chord else 0.0
        update = GRPOUpdate(samples, GRPOObjective(self.args, step), self.backend, self.passes)
        with self.policy.prepacked():
            update.run(1 - mu, metrics)
            if self.chord:
                with metrics.timing("update"):
                    self.chord.backward(mu, self.backend, self.passes, metrics)
        if update.logs_entropy:
            self.completions.annotate(samples, {"entropy": update.entropies().tolist()})
        if step == 0 and self.reference:
            self._check_first_kl(self.reference, samples)

    def measure_validation(self, metrics: Metrics) -> None:
        for samples in self.validation_samples(self._eval_size, metrics):
            self.board.score(samples, self.state, metrics)
            for k, chances in self.board.pass_rates(samples, self._eval_size).items():
                metrics.add(f"pass@{k}", sum(chances), len(chances))
            if not self.board.rewards:
                _, own = self._score_own_events(samples, metrics)
                kl = reference_kl(torch.cat(own), torch.cat(self._teacher_logprobs(samples, metrics)))
                metrics.add("teacher_kl", kl.sum(), len(kl))

    def preview(self) -> dict[str, list[str]]:
        return super().preview() | {
            "CHORD's rows": describe_rows(self, self.chord.stream.rows, True) if self.chord else [],
            "Rewards": reward_preview(self.board.rewards, self, self.args.reward_timeout),
        }

    def progress(self) -> dict[str, Any]:
        return super().progress() | {"chord_rows_drawn": self.chord.stream.position if self.chord else 0}

    def restore_progress(self, progress: dict[str, Any], folder: Path) -> None:
        super().restore_progress(progress, folder)
        if self.chord:
            self.chord.stream.seek(progress["chord_rows_drawn"])

    def _check_first_kl(self, reference: Advisor, samples: list[GRPOSample]) -> None:
        tokens = np.mean([sample.trained_count for sample in samples]) if self.args.kl_in_reward else 1
        if (kl := self.metrics.means("kl").get("kl", 0) / tokens) > FIRST_KL_TO_WARN:
            get_logger().warning(
                "The KL is %.3g a token before any update: the reference, %s, is not the model that training starts "
                "from.",
                *(kl, reference.description),
            )

    def _rewarded_rollout(self) -> list[GRPOSample]:
        """Dynamic sampling fills it with groups that differ in reward, or else falls back on the first."""
        first = self._draw_and_score()
        if not self.args.dynamic_sample:
            return first
        kept, rollouts = self.board.varied(first), 1
        while len(kept) < len(first) and rollouts <= self.args.max_resample_times:
            kept, rollouts = kept + self.board.varied(self._draw_and_score()), rollouts + 1
        self.metrics.add("dynamic_sample/rollouts", rollouts)
        self.metrics.add("dynamic_sample/filled", len(kept) >= len(first))
        return kept[: len(first)] if len(kept) >= len(first) else first

    def _draw_and_score(self) -> list[GRPOSample]:
        samples = self.draw()
        self.completions.annotate(samples, self.board.score(samples, self.state, self.metrics))
        return samples

    def _kl_penalties(self, samples: list[GRPOSample], outlives_step: bool) -> Floats:
        own, reference = (
            self.logprobs(samples, None, "old_policy"),
            self.logprobs(samples, self.reference, "reference"),
        )
        if outlives_step:
            _store(samples, "old_logprobs", own)
        kls = np.array([float((ours - theirs).double().sum()) for ours, theirs in zip(own, reference, strict=True)])
        self.metrics.add("kl", kls.sum(), len(kls))
        return self.args.beta * kls

    @property
    def _takes_old_from_sampler(self) -> bool:
        """It saves a pass, unless the ratio or a correction is too fine for the sampler's rounding."""
        args = self.args
        needs_own = args.rollout_importance_sampling_mode or args.log_rollout_offpolicy_metrics or args.kl_in_reward
        is_coarse = args.importance_sampling_level == "token" and not (needs_own or self.has_teacher)
        return args.async_generate and is_coarse and not args.lacks_sampler_logprobs

    def _teacher_logprobs(self, samples: list[GRPOSample], metrics: Metrics) -> list[Tensor]:
        def score(views: list[OnPolicySample]) -> list[Tensor]:
            if not self.remote_teachers:
                return self.logprobs(views, self.teacher, "teacher", metrics)
            with metrics.timing("teacher"):
                answers = self.world.shared_out(views, by_group(views), self.remote_teachers.score)
            return [torch.tensor(scores.logprobs) for scores in answers]

        return score_stop_events(list(map(teacher_view, samples)), self.merged_stop_ids, score)[1]

    def _score_own_events(self, samples: list[GRPOSample], metrics: Metrics) -> tuple[list[Tensor], list[Tensor]]:
        score = partial(self.logprobs, advisor=None, phase="old_policy", metrics=metrics)
        return score_stop_events(samples, self.merged_stop_ids, score)


def _store(samples: Sequence[GRPOSample], field: str, logprobs: list[Tensor]) -> None:
    for sample, values in zip(samples, logprobs, strict=True):
        setattr(sample, field, values.float().numpy())
