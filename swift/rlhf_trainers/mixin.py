"""What GRPO and GKD share: rows to rollouts, rollouts to optimiser steps, and the teacher."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from swift.model.adapters import switched_adapter
from swift.model.weights import Weights
from swift.rl_core.data import OnPolicySample
from swift.rlhf_trainers import pending
from swift.rlhf_trainers.dry_run import sampling_preview
from swift.rlhf_trainers.setup import RLHFSetup
from swift.rlhf_trainers.utils import encode_response, encode_sample
from swift.trainers.metrics import Metrics
from swift.utils.logger import get_logger

TRAINING_SEEDS, EVAL_SEEDS = 0, 1


class RLHFTrainerMixin(RLHFSetup):
    _evaluations = 0

    @abstractmethod
    def sample_rollout(self) -> list[Any]:
        """A new rollout, as far as it can be made without the trained model, which may be busy."""

    def prepare_rollout(self, samples: list[Any], outlives_step: bool) -> list[Any]:
        """The rest, under the weights that sampled it. `outlives_step` says that they change before it is used up."""
        return samples

    def roll_out(self, outlives_step: bool) -> list[Any]:
        return self.prepare_rollout(self.sample_rollout(), outlives_step)

    def frozen_models(self) -> list[Weights]:
        return [self.teacher.policy.weights] if self.teacher and self.teacher.is_separate else []

    def preview(self) -> dict[str, list[str]]:
        return sampling_preview(self)

    def null_ref_context(self) -> AbstractContextManager[None]:
        """Turns the model into its reference: the trainer's, or the reference adapter, or else no adapter."""
        if (advisor := getattr(self, "reference", None)) and not advisor.is_separate:
            return advisor.switch()
        reference, trained = (getattr(self, name, None) for name in ("ref_adapter_name", "model_adapter_name"))
        return switched_adapter(self.model, reference, then=trained or "default")

    @property
    def temperature(self) -> float:
        return self.args.temperature

    def accumulate_gradients(self) -> None:
        args, step = self.args, self.state.global_step
        rollout_size = args.generation_batch_size * self.num_iterations
        while (missing := self.step_size - len(self._pending)) > 0:
            self._queue(self.roll_out(outlives_step=rollout_size > missing))
        samples, self._pending = self._pending[: self.step_size], self._pending[self.step_size :]
        ages = [step - sample.sampled_at_step for sample in samples if sample.sampled_at_step is not None]
        self.metrics.add("staleness", sum(ages), len(ages))
        ahead = math.ceil((self.step_size - len(self._pending)) / rollout_size)
        if not (args.async_generate and ahead > 0 and step + 1 < self.max_steps):
            self.backward(samples)
            return
        # It is the update that leaves the main thread, because rewards and their time limits need signals.
        with self.sampler.serving(str(step), self.metrics):
            update = self._updater.submit(self._backward_aside, samples)
            try:
                rollouts = [self.sample_rollout() for _ in range(ahead)]
            finally:
                update.result()
        for rollout in rollouts:  # the optimiser has not stepped yet, so these are still the weights that sampled
            self._queue(self.prepare_rollout(rollout, outlives_step=True))

    def draw(self, with_reply: bool = False) -> list[Any]:
        samples = self.next_samples(self.args.generation_batch_size, with_reply)
        self._finish(samples, with_reply, (TRAINING_SEEDS, self.stream.position), self.metrics)
        if not with_reply:
            self.completions.add(samples, self.state.global_step + 1)
        return samples

    def validation_samples(self, group_size: int, metrics: Metrics) -> Iterator[list[Any]]:
        """Every evaluation uses the same seeds, so that only the model differs between them."""
        self._evaluations += 1
        for first_row, samples in self.validation_batches(group_size):
            self._finish(samples, self.uses_responses, (EVAL_SEEDS, first_row), metrics)
            yield samples

    def log(self, values: dict[str, Any]) -> None:
        if line := self.completions.take_line():
            self.append_to("completions.jsonl", [line])
        super().log(values)

    def progress(self) -> dict[str, Any]:
        return super().progress() | pending.as_json(self._pending)

    def restore_progress(self, progress: dict[str, Any], folder: Path) -> None:
        super().restore_progress(progress, folder)
        self._pending = pending.from_json(progress, self.sample_class, self.template)

    def _backward_aside(self, samples: list[Any]) -> None:
        try:
            self.backward(samples)
        except BaseException as error:
            self.world.give_up(error)  # the main threads may be minutes from a point at which they could agree
            raise

    def _queue(self, rollout: list[Any]) -> None:
        # A step may hold a group twice, and that is two groups.
        self._pending += [
            replace(s, prompt_id=f"{s.prompt_id}#{n}") for n in range(self.num_iterations) for s in rollout
        ]

    def _finish(
        self, samples: Sequence[OnPolicySample], has_reply: bool, seed: tuple[int, int], metrics: Metrics
    ) -> None:
        step = self.state.global_step
        if not has_reply:
            # Each evaluation syncs afresh, because a caller may have changed the weights with no step.
            is_training = seed[0] == TRAINING_SEEDS
            label = str(step) if is_training else f"evaluation-{self._evaluations}"
            with self.sampler.serving(label, metrics), metrics.timing("sampling"):
                (self.rollout if is_training else self.eval_rollout).complete(samples, (self.args.seed, *seed))
            _measure_entropy(samples, metrics)
            _measure_lengths(samples, metrics)
            if self.scheduler:
                _measure_turns(samples, metrics)
            if not is_training and self.args.eval_temperature not in (None, self.temperature):
                for sample in samples:  # at another temperature, they are not the trainer's to compare with
                    sample.rollout_logprobs = []
        for sample in samples:
            if has_reply:
                encode_response(sample, self.template, self.args.loss_scale)
            sample.encoded = sample.encoded or encode_sample(sample, self.template)
            sample.sampled_at_step = None if has_reply else step
            sample.build_teacher_view()
            if self.remote_teachers:
                sample.teacher_name = self.remote_teachers.name_for(sample.extra, sample.row_origin)


def _measure_lengths(samples: Sequence[OnPolicySample], metrics: Metrics) -> None:
    lengths = [sample.completion_length for sample in samples]
    metrics.add("completions/mean_length", sum(lengths), len(samples))
    metrics.add_minimum("completions/min_length", min(lengths))
    metrics.add_maximum("completions/max_length", max(lengths))
    metrics.add("completions/clipped_ratio", sum(sample.is_truncated for sample in samples), len(samples))


def _measure_entropy(samples: Sequence[OnPolicySample], metrics: Metrics) -> None:
    total, count = 0.0, 0
    for logprobs in (turn for sample in samples for turn in sample.rollout_logprobs):
        if math.isnan(turn_total := sum(logprobs)):  # a scheduler has put in tokens of its own
            logprobs = [logprob for logprob in logprobs if not math.isnan(logprob)]
            turn_total = sum(logprobs)
        total, count = total - turn_total, count + len(logprobs)
    metrics.add("entropy/sampled", total, count)


def _measure_turns(samples: Sequence[OnPolicySample], metrics: Metrics) -> None:
    infos = [sample.rollout_infos for sample in samples]
    metrics.add("num_turns", sum(own["num_turns"] for own in infos), len(infos))
    metrics.add("num_branches", sum(len(sample.sequences) for sample in samples), len(samples))
    for name in ("calls", "errors", "timeouts"):
        if counts := [own[f"tool_{name}"] for own in infos if f"tool_{name}" in own]:
            metrics.add(f"tools/{name}", sum(counts), len(counts))
    if reasons := [own["ended_by"] for own in infos if own.get("ended_by", "length") != "length"]:
        get_logger().warning("%d trajectories ended early, the first because %s.", len(reasons), reasons[0])
