"""GRPO's variants, as tables of pure functions. Tensors are [B, T], samples by trained tokens, unless named."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swift.arguments import GRPOConfig
from swift.rl_core.losses import bounded_exp, sequence_means

FIPO_SAFE_WEIGHTS = (0.8, 1.0)


class Tokens(NamedTuple):
    logps: Tensor
    log_ratio: Tensor  # to the policy that was sampled from
    ratio: Tensor  # at the chosen level
    advantages: Tensor
    mask: Tensor


class StepCounts(NamedTuple):
    """Of the whole optimiser step. A pass divides by these, so the split into passes changes nothing."""

    samples: float
    tokens: float
    kept_tokens: float  # what the overlong filter and the sequence mask leave


# By --importance_sampling_level: the log of the ratio that a token gets, from the tokens' own and their mask.
LOG_RATIO_LEVELS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "token": lambda log_ratio, mask: log_ratio,
    "sequence": lambda log_ratio, mask: sequence_means(log_ratio, mask).expand_as(log_ratio),
    "sequence_token": lambda log_ratio, mask: (
        sequence_means(log_ratio, mask).detach() + (log_ratio - log_ratio.detach())
    ),
}


def clipped(tokens: Tokens, args: GRPOConfig) -> Tensor:
    capped = tokens.ratio if args.delta is None else tokens.ratio.clamp(max=args.delta)
    within_range = tokens.ratio.clamp(1 - args.epsilon, 1 + args.epsilon_high)
    return -torch.minimum(capped * tokens.advantages, within_range * tokens.advantages)


def cispo(tokens: Tokens, args: GRPOConfig) -> Tensor:
    return -tokens.ratio.detach().clamp(max=args.epsilon_high) * tokens.advantages * tokens.logps


def sapo(tokens: Tokens, args: GRPOConfig) -> Tensor:
    tau = torch.where(tokens.advantages > 0, args.tau_pos, args.tau_neg)
    return -tokens.advantages * 4 / tau * torch.sigmoid(tau * (tokens.ratio - 1))


def fipo(tokens: Tokens, args: GRPOConfig) -> Tensor:
    """The clipped loss, weighted by how far the policy has moved on the tokens that follow."""
    counted = tokens.mask if args.delta is None else tokens.mask & (tokens.ratio <= args.delta)
    weights = bounded_exp(discounted_sums(tokens.log_ratio.detach() * counted, 2 ** (-1 / args.fipo_decay_rate)))
    if args.fipo_clip_range:
        weights = weights.clamp(1 if args.fipo_clip_high_only else 1 - args.fipo_clip_range, 1 + args.fipo_clip_range)
    is_risky = (tokens.advantages < 0) & (tokens.ratio > args.fipo_safety_threshold)
    return clipped(tokens, args) * torch.where(is_risky, weights.clamp(*FIPO_SAFE_WEIGHTS), weights)


def discounted_sums(values: Tensor, discount: float) -> Tensor:
    """Each value plus the discounted ones after it. The reach doubles each round, so there is no T x T matrix."""
    reach = 1
    while reach < values.shape[-1]:
        values = values + discount**reach * F.pad(values[:, reach:], (0, reach))
        reach *= 2
    return values


def real(tokens: Tokens, membership_GB: Tensor, args: GRPOConfig) -> Tensor:
    """The mean over G groups of a loss for telling a group's better completions from the others by their log-ratio."""
    scores_B, is_better_B = (
        sequence_means(tokens.log_ratio, tokens.mask)[:, 0] / args.real_tau,
        ((tokens.advantages > 0) & tokens.mask).any(-1),
    )
    better_GB, others_GB = membership_GB & is_better_B, membership_GB & ~is_better_B

    def log_one_plus_sum_exp(values_B: Tensor, among_GB: Tensor) -> Tensor:
        return F.pad(torch.where(among_GB, values_B, -torch.inf), (0, 1)).logsumexp(-1)

    losses_G = log_one_plus_sum_exp(scores_B, others_GB) + log_one_plus_sum_exp(-scores_B, better_GB)
    return (losses_G * (better_GB.any(-1) & others_GB.any(-1))).mean()


def per_sequence(mask: Tensor, counts: StepCounts, args: GRPOConfig) -> Tensor:
    return mask / (mask.sum(-1, keepdim=True).clamp(min=1) * counts.samples)


def per_kept_token(mask: Tensor, counts: StepCounts, args: GRPOConfig) -> Tensor:
    return mask / max(counts.kept_tokens, 1)


def per_sampled_token(mask: Tensor, counts: StepCounts, args: GRPOConfig) -> Tensor:
    return mask / max(counts.tokens, 1)


def per_allowed_token(mask: Tensor, counts: StepCounts, args: GRPOConfig) -> Tensor:
    return mask / (counts.samples * args.max_completion_length)


class LossType(NamedTuple):
    token_weights: Callable[[Tensor, StepCounts, GRPOConfig], Tensor]  # each token's share of the step's loss
    token_loss: Callable[[Tokens, GRPOConfig], Tensor] | None = None
    step_loss: Callable[[Tokens, Tensor, GRPOConfig], Tensor] | None = None  # one that is no sum over samples


LOSS_TYPES = {
    "grpo": LossType(per_sequence, clipped),
    "bnpo": LossType(per_kept_token, clipped),
    "dr_grpo": LossType(per_allowed_token, clipped),
    "dapo": LossType(per_sampled_token, clipped),
    "cispo": LossType(per_sampled_token, cispo),
    "sapo": LossType(per_sequence, sapo),
    "fipo": LossType(per_sampled_token, fipo),
    "real": LossType(per_kept_token, step_loss=real),
}

# By --rollout_importance_sampling_mode: a token's weight, from its own ratio, its sequence's and the threshold.
ROLLOUT_CORRECTIONS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "token_truncate": lambda own, whole, limit: own.clamp(max=limit),
    "token_mask": lambda own, whole, limit: own * (own <= limit),
    "sequence_truncate": lambda own, whole, limit: whole.clamp(max=limit).expand_as(own),
    "sequence_mask": lambda own, whole, limit: own * (whole <= limit),
}


def rollout_weights(log_ratio: Tensor, mask: Tensor, mode: str, threshold: float) -> Tensor:
    """`log_ratio` is the trainer's log-prob at sampling time, less the sampler's."""
    own = bounded_exp(log_ratio)
    return ROLLOUT_CORRECTIONS[mode](own, sequence_means(own.log(), mask).exp(), threshold)


def rlsd_advantages(advantages: Tensor, teacher_log_ratio: Tensor, share: float, args: GRPOConfig) -> Tensor:
    """The reward keeps the direction, and the teacher sets how much of it each token gets."""
    reach = args.rlsd_reweight_clip_range
    scales = 1 - share + share * bounded_exp(advantages.sign() * teacher_log_ratio).clamp(1 - reach, 1 + reach)
    return advantages * (torch.where(advantages < 0, scales, 1) if args.rlsd_negative_only else scales)


def sdar(logps: Tensor, teacher_logps: Tensor, gate_beta: float) -> Tensor:
    """Pulls the policy up on the tokens that the teacher finds likelier."""
    gap = teacher_logps - logps
    return torch.sigmoid(gate_beta * gap.detach()) * gap
