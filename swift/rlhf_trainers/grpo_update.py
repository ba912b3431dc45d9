"""One GRPO step's passes: a survey where the loss needs one, then forward and backward. B: samples, T: tokens."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from swift.model.head import entropy
from swift.model.policy import Scored
from swift.rl_core.data import GRPOSample
from swift.rl_core.diagnostics import entropy_metrics, policy_metrics, sampler_metrics
from swift.rl_core.losses import as_padded, sequence_means
from swift.rl_core.objective import GRPOObjective
from swift.rl_core.packing import group_indices
from swift.rlhf_trainers.passes import Pass, Passes
from swift.rlhf_trainers.utils import collate, grpo_batch
from swift.trainers.backend import Backend
from swift.trainers.metrics import Metrics


class GRPOUpdate:
    def __init__(
        self, samples: Sequence[GRPOSample], objective: GRPOObjective, backend: Backend, passes: Passes
    ) -> None:
        self._samples, self._objective, self._backend, self._passes = samples, objective, backend, passes
        self._batch = grpo_batch(samples).to_device(passes.device)
        self._trained = [row for row, sample in enumerate(samples) if sample.has_gradient]
        # The present policy's. A sample that is never run has no advantage, so its zeros reach no loss or metric.
        self._found_2BT = torch.zeros(2, *self._batch.completion_mask.shape, device=passes.device)
        self._logps_BT, self._entropies_BT = self._found_2BT
        self.logs_entropy = objective.args.log_entropy or objective.args.top_entropy_quantile < 1

    def run(self, weight: float, metrics: Metrics) -> None:
        """Adds the gradient of `weight` times the step's loss."""
        objective, passes = self._objective, self._passes
        if rows := self._surveyed_rows():
            with metrics.timing("survey"), torch.no_grad():
                list(self._forward(rows))
        with metrics.timing("update"):
            entropies_BT = self._unify_entropies() if objective.args.top_entropy_quantile < 1 else self._entropies_BT
            plan = objective.plan(self._batch, self._logps_BT, entropies_BT)
            metrics.add("loss", weight * plan.step_loss / passes.world.size, 1 / passes.world.size)
            tokens = sum(self._samples[row].trained_count for row in self._trained)
            for part, scores, logps_BT in self._forward(self._trained or self._any_row_in_lockstep()):
                part = part if self._trained else part._replace(weight=0)
                own_batch = plan.batch.rows(part.indices, logps_BT.shape[1])
                loss = weight * objective.loss(logps_BT, own_batch, plan.counts)
                self._backend.backward(passes.loss(part, loss, scores, max(tokens, 1), metrics))
                metrics.add("loss", part.weight * loss.detach(), 0)
        metrics.add_all(policy_metrics(objective, self._logps_BT, self._batch))
        if rows := self._trained:
            metrics.add_all(
                sampler_metrics(objective, self._logps_BT[rows], self._batch.rows(rows, self._logps_BT.shape[1]))
            )
        for members in group_indices([sample.teacher_name for sample in self._samples]):
            if name := self._samples[members[0]].teacher_name:
                own = policy_metrics(
                    objective, self._logps_BT[members], self._batch.rows(members, self._logps_BT.shape[1])
                )
                metrics.add(f"teachers/{name}/teacher_kl", own["teacher_kl"])
        if self.logs_entropy:
            metrics.add_all(entropy_metrics(self.entropies(), plan.entropy_threshold))

    def entropies(self) -> Tensor:
        """Each sample's mean."""
        return sequence_means(self._entropies_BT, self._batch.completion_mask)[:, 0]

    def _unify_entropies(self) -> Tensor:
        """Tokens with one context have one entropy, which separate passes round differently. Return the highest."""
        mask_BT, passes = self._batch.completion_mask, self._passes
        contexts_N = collate(self._samples, passes.template, passes.device)["read_at"]  # nodes of the whole step's tree
        distinct, context_indices_N = contexts_N.unique(return_inverse=True)
        maxima = self._entropies_BT.new_zeros(len(distinct))
        maxima.scatter_reduce_(0, context_indices_N, self._entropies_BT[mask_BT], "amax", include_self=False)
        return as_padded(maxima[context_indices_N], mask_BT)

    def _surveyed_rows(self) -> list[int]:
        """The entropy is that of all samples, so those with no gradient are run for it."""
        skipped = [row for row, sample in enumerate(self._samples) if self.logs_entropy and not sample.has_gradient]
        return skipped + (self._trained if self._objective.needs_survey(self._batch) else [])

    def _any_row_in_lockstep(self) -> list[int]:
        """DeepSpeed cannot step without a backward pass, even when the whole step has nothing to train."""
        return [0] if self._backend.in_lockstep else []

    def _forward(self, rows: list[int]) -> Iterator[tuple[Pass, Scored, Tensor]]:
        """This process's passes, with their rows as indices, and their log-probs. All processes' are then kept."""
        samples, temperature = [self._samples[row] for row in rows], self._objective.args.temperature
        own_rows: list[int] = []
        for part, model_inputs in self._passes.over(samples):
            scores = self._backend.module(
                **model_inputs, temperature=temperature, statistic=entropy if self.logs_entropy else None
            )
            width = max(samples[index].trained_count for index in part.indices)
            part = part._replace(indices=[rows[index] for index in part.indices])
            mask_BT = self._batch.completion_mask[part.indices, :width]
            self._found_2BT[:, part.indices, :width] = torch.stack(
                [as_padded(one, mask_BT) for one in (scores.logprobs, scores.statistics)]
            )
            own_rows += part.indices * part.weight
            yield part, scores, as_padded(scores.values, mask_BT)
        for their_rows, found in self._passes.world.gather((own_rows, self._found_2BT[:, own_rows].cpu())):
            self._found_2BT[:, their_rows] = found.to(self._passes.device)
