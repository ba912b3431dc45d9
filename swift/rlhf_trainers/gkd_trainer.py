"""GKD: the student moves toward a teacher's whole distribution, on its own samples or on the dataset's responses."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swift.arguments import GKDConfig
from swift.model.head import Teacher, TopKTeacher
from swift.model.loading import ModelSource
from swift.model.policy import Scored
from swift.rl_core.data import DataSource, GKDSample
from swift.rl_core.diagnostics import gap_metrics
from swift.rl_core.losses import TopK, distillation_loss
from swift.rl_core.packing import group_indices
from swift.rlhf_trainers.advisors import Advisor
from swift.rlhf_trainers.base import template_for
from swift.rlhf_trainers.mixin import RLHFTrainerMixin
from swift.rlhf_trainers.passes import Pass
from swift.rlhf_trainers.utils import (
    ModelInputs,
    data_source,
    gkd_batch,
    teacher_view,
)
from swift.template import Template
from swift.trainers.metrics import Metrics
from swift.utils.errors import UserError

# A teacher keeps no activations, so it can take several of the student's passes as one. A CPU lays out the weights
# again for each pass.
PASSES_PER_VISIT = {"cpu": 4, "cuda": 1}


class GKDTrainer(RLHFTrainerMixin):
    """Trains `model`, a transformers or peft model, in place.

    The teacher is `teacher_model`, which must share the vocabulary. If that is the peft model itself, it teaches with
    its adapter `teacher_adapter_name`, or with none. Without one, the model teaches itself from `teacher_prompt`.
    """

    objective = "GKD"
    sample_class = GKDSample
    default_truncation = "delete"
    args: GKDConfig
    _generator_step: int | None = None

    def __init__(
        self,
        model: ModelSource,
        *,
        args: GKDConfig,
        train_dataset: Iterable[Any],
        eval_dataset: Iterable[Any] | None = None,
        template: Template | None = None,
        callbacks: Sequence[Any] = (),
        teacher_model: ModelSource | None = None,
        teacher_adapter_name: str | None = None,
        gkd_logits_topk: int | None = None,
        tools: Sequence[Callable[..., Any]] = (),
    ) -> None:
        super().__init__(args, template_for(model, template), callbacks, can_evaluate=eval_dataset is not None)
        self.args.gkd_logits_topk = gkd_logits_topk or args.gkd_logits_topk
        if args.lmbda == 0:  # nothing is sampled
            self.args.use_vllm = self.args.async_generate = False
        self.uses_responses, self.teacher_top_k = args.lmbda < 1, self.args.gkd_logits_topk or 0
        self.prepare_data(model, teacher_model, train_dataset, eval_dataset, tools)
        if not self.has_teacher:
            raise UserError(
                "GKD needs --teacher_model, --teacher_model_server, or a teacher_prompt column to teach itself from."
            )
        self.choose_best_metric(["loss"])
        if not args.dry_run:
            self.prepare_models(model, teacher_model, teacher_adapter_name)
            self.prepare_training()
            if self.teacher:
                self._teacher_head = self.teacher.lasting_head()

    def sample_rollout(self) -> list[GKDSample]:
        # Each step has its own generator, so that every process and a resumed run draw alike for each rollout.
        if self._generator_step != (step := self.state.global_step):
            self._generator_step, self._generator = step, random.Random(self.args.seed + step)
        on_policy = self._generator.random() <= self.args.lmbda
        self.metrics.add("on_policy_ratio", float(on_policy))
        return self.draw(with_reply=not on_policy)

    def backward(self, samples: list[GKDSample]) -> None:
        step_tokens = max(1, sum(sample.trained_count for sample in samples))
        with self.policy.prepacked():
            for part, scores in self._scored(samples, self.metrics):
                with self.metrics.timing("update"):
                    loss = scores.values.sum() / step_tokens
                    self.backend.backward(self.passes.loss(part, loss, scores, step_tokens, self.metrics))
        self.world.gather(None)  # where the others learn of a failure or a signal before they step

    def measure_validation(self, metrics: Metrics) -> None:
        for samples in self.validation_samples(1, metrics):
            list(self._scored(samples, metrics))

    def _scored(self, samples: list[GKDSample], metrics: Metrics) -> Iterator[tuple[Pass, Scored]]:
        """This process's passes, each of which the caller backpropagates before the next is run."""
        args = self.args
        stop_ids_S = torch.tensor(self.merged_stop_ids, device=self.device) if self.merged_stop_ids else None
        for members in group_indices([data_source(sample) for sample in samples]):
            alike = [samples[index] for index in members]
            is_supervised = data_source(alike[0]) == DataSource.DATASET
            loss = partial(
                distillation_loss,
                beta=args.beta,
                top_k=args.gkd_logits_topk,
                sft_alpha=args.sft_alpha if is_supervised else 0,
                temperature=args.temperature,
                stop_ids_S=stop_ids_S,
            )
            parts = self.passes.split(alike)
            by_part = [[alike[index] for index in part.indices] for part in parts]
            teachers = self._local(self.teacher, by_part, metrics) if self.teacher else self._remote(by_part, metrics)
            for part, own, with_loss in zip(parts, by_part, teachers, strict=True):
                with metrics.timing("update"):
                    inputs = self.passes.inputs(alike, part)
                    scores = self.backend.module(**inputs, temperature=args.temperature, teacher=with_loss(loss))
                if part.weight:
                    self._measure(own, scores, metrics)
                yield part, scores

    def _measure(self, samples: list[GKDSample], scores: Scored, metrics: Metrics) -> None:
        losses = scores.values.detach()
        metrics.add("loss", losses.sum(), len(losses))
        for sample, own in zip(samples, losses.split([s.trained_count for s in samples]), strict=True):
            if sample.teacher_name:
                metrics.add(f"teachers/{sample.teacher_name}/loss", own.sum(), len(own))
        if (sampled := gkd_batch(samples).rollout_logprobs) is not None:  # NaN for tokens that a scheduler put in
            metrics.add_all(gap_metrics((scores.logprobs - sampled.to(self.device)).nan_to_num()), len(losses))

    def _local(self, teacher: Advisor, parts: list[list[GKDSample]], metrics: Metrics) -> Iterator[partial[Any]]:
        """A few passes at a time. An offloaded teacher comes to the device once, and its states wait off it."""
        size = PASSES_PER_VISIT[self.device.type]
        passes = replace(self.passes_of(teacher).own(), budget_factor=size)

        def hidden_states(model_inputs: ModelInputs) -> Tensor:
            states = teacher.policy(teacher.policy.hidden_states, **model_inputs)
            return states.cpu() if teacher.is_offloaded else states

        size = max(len(parts), 1) if teacher.is_offloaded else size
        for visit in (parts[start : start + size] for start in range(0, len(parts), size)):
            with metrics.timing("teacher"), teacher.consulted():
                states = iter(passes.by_sample([teacher_view(one) for part in visit for one in part], hidden_states))
            for part in visit:
                yield partial(Teacher, self._teacher_head, torch.cat([*islice(states, len(part))]).to(self.device))

    def _remote(self, parts: list[list[GKDSample]], metrics: Metrics) -> Iterator[partial[Any]]:
        """The servers are asked for all the passes at once."""
        assert self.remote_teachers
        with metrics.timing("teacher"):
            answers = iter(self.remote_teachers.score([sample for part in parts for sample in part]))
        self.world.gather(None)  # a server's failure is agreed on before any process is in a collective pass
        for part in parts:
            _, *top = zip(*islice(answers, len(part)), strict=True)
            yield partial(TopKTeacher, TopK(*(torch.tensor(np.concatenate(rows), device=self.device) for rows in top)))
