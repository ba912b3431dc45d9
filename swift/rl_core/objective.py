"""One GRPO step's loss, put together from the tables and cut into parts that can be backpropagated one by one.

Tensors are [B, T], samples by trained tokens, unless named.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from swift.arguments import GRPOConfig
from swift.rl_core import policy_losses
from swift.rl_core.data import GRPOBatch
from swift.rl_core.losses import bounded_exp, reference_kl, sequence_means
from swift.rl_core.policy_losses import LOG_RATIO_LEVELS, LOSS_TYPES, LossType, StepCounts, Tokens
from swift.rl_core.schedules import rlsd_lambda


@dataclass(frozen=True)
class StepPlan:
    """What is known about a step before its first backward pass."""

    batch: GRPOBatch
    counts: StepCounts
    step_loss: Tensor | float = 0.0  # the part of the loss that reaches passes only as `batch.step_slopes`
    entropy_threshold: Tensor | None = None


@dataclass(frozen=True)
class GRPOObjective:
    args: GRPOConfig
    step: int = 0

    @property
    def loss_type(self) -> LossType:
        return LOSS_TYPES[self.args.loss_type]

    def needs_survey(self, batch: GRPOBatch) -> bool:
        """Whether `plan` needs the present policy's log-probs or entropies, which cost a pass."""
        args, has_step_loss = self.args, self.loss_type.step_loss is not None
        divides_by_kept = self.loss_type.token_weights is policy_losses.per_kept_token
        return (
            args.top_entropy_quantile < 1
            or (has_step_loss and batch.old_per_token_logps is not None)
            or (divides_by_kept and args.off_policy_sequence_mask_delta is not None)
        )

    def plan(self, batch: GRPOBatch, logps: Tensor, entropies: Tensor) -> StepPlan:
        """`logps` and `entropies` may be any numbers unless `needs_survey`."""
        mask, threshold = batch.completion_mask, None
        counts = (len(mask), int(mask.sum()), int(self.kept(logps, batch).sum()))
        if self.args.top_entropy_quantile < 1 and mask.any():
            threshold = quantile(entropies[mask], 1 - self.args.top_entropy_quantile)
            batch = replace(batch, entropy_mask=entropies >= threshold)
        plan = StepPlan(batch, StepCounts(*counts), entropy_threshold=threshold)
        if self.loss_type.step_loss is None:
            return plan
        assert batch.group_index is not None
        membership_GB = batch.group_index == batch.group_index.unique()[:, None]
        if batch.scored_mask is not None:
            membership_GB &= batch.scored_mask
        logps = logps.detach().requires_grad_()
        loss = self.loss_type.step_loss(self.tokens(logps, batch), membership_GB, self.args)
        (slopes,) = torch.autograd.grad(loss, logps)
        return replace(plan, batch=replace(batch, step_slopes=slopes), step_loss=loss.detach())

    def loss(self, logps: Tensor, batch: GRPOBatch, counts: StepCounts) -> Tensor:
        """The share of the step's loss that belongs to these rows of the plan's batch."""
        args, loss_type, tokens = self.args, self.loss_type, self.tokens(logps, batch)
        losses = loss_type.token_loss(tokens, args) if loss_type.token_loss else torch.zeros_like(logps)
        if batch.entropy_mask is not None:
            losses = losses * batch.entropy_mask
        if batch.ref_per_token_logps is not None:
            losses = losses + args.beta * reference_kl(logps, or_present(batch.ref_per_token_logps, logps))
        if args.rollout_importance_sampling_mode:
            losses = losses * self.rollout_weights(logps, batch)
        total = (losses * loss_type.token_weights(tokens.mask, counts, args)).sum()
        if args.sdar_loss_coef:
            gated = policy_losses.sdar(logps, or_present(batch.teacher_per_token_logps, logps), args.sdar_gate_beta)
            total = (
                total + args.sdar_loss_coef * (gated * policy_losses.per_kept_token(tokens.mask, counts, args)).sum()
            )
        if batch.step_slopes is not None:
            total = total + (batch.step_slopes * (logps - logps.detach())).sum()
        return total

    def tokens(self, logps: Tensor, batch: GRPOBatch) -> Tokens:
        old_logps, mask = or_present(batch.old_per_token_logps, logps), self.kept(logps, batch)
        log_ratio = logps - old_logps
        ratio = bounded_exp(LOG_RATIO_LEVELS[self.args.importance_sampling_level](log_ratio, mask))
        return Tokens(logps, log_ratio, ratio, self._advantages(old_logps, batch), mask)

    def kept(self, logps: Tensor, batch: GRPOBatch) -> Tensor:
        """The mask of the tokens that the filters leave."""
        args, mask = self.args, batch.completion_mask
        if args.overlong_filter:
            mask = mask & ~batch.truncated_mask[:, None]
        if args.off_policy_sequence_mask_delta is not None:
            assert batch.advantages is not None
            sampled = or_present(batch.rollout_per_token_logps, or_present(batch.old_per_token_logps, logps))
            has_drifted = sequence_means(sampled - logps, mask) > args.off_policy_sequence_mask_delta
            mask = mask & ~(has_drifted & (batch.advantages < 0))
        return mask

    def rollout_weights(self, logps: Tensor, batch: GRPOBatch) -> Tensor:
        args = self.args
        assert args.rollout_importance_sampling_mode
        return policy_losses.rollout_weights(
            sampler_log_ratio(logps, batch),
            batch.completion_mask,
            args.rollout_importance_sampling_mode,
            args.rollout_importance_sampling_threshold,
        )

    def _advantages(self, old_logps: Tensor, batch: GRPOBatch) -> Tensor:
        args = self.args
        assert batch.advantages is not None
        if batch.teacher_per_token_logps is None or args.sdar_loss_coef:
            return batch.advantages
        log_ratio = or_present(batch.teacher_per_token_logps, old_logps) - old_logps
        if args.advantage_reweight:
            share = rlsd_lambda(
                self.step, args.rlsd_lambda, args.rlsd_lambda_warmup_steps, args.rlsd_lambda_decay_steps
            )
            return policy_losses.rlsd_advantages(batch.advantages, log_ratio, share, args)
        return batch.advantages + args.teacher_kl_coef * log_ratio


def or_present(stored_logps: Tensor | None, logps: Tensor) -> Tensor:
    """Where no log-probs were stored, they are the present policy's, with no gradient."""
    return logps.detach() if stored_logps is None else torch.where(stored_logps.isnan(), logps.detach(), stored_logps)


def sampler_log_ratio(logps: Tensor, batch: GRPOBatch) -> Tensor:
    old_logps = or_present(batch.old_per_token_logps, logps)
    return old_logps - or_present(batch.rollout_per_token_logps, old_logps)


def quantile(values_N: Tensor, share: float) -> Tensor:
    """As torch.quantile, which refuses more than 2**24 values."""
    rising_N, (index, fraction) = values_N.sort().values, divmod(share * (len(values_N) - 1), 1)
    return rising_N[int(index)].lerp(rising_N[min(int(index) + 1, len(values_N) - 1)], fraction)
