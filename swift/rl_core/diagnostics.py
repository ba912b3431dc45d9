"""What is logged about a GRPO step. Tensors are [B, T], samples by trained tokens, unless named."""

import torch
from torch import Tensor

from swift.rl_core import policy_losses
from swift.rl_core.data import GRPOBatch
from swift.rl_core.losses import bounded_exp, reference_kl, sequence_means
from swift.rl_core.objective import GRPOObjective, or_present, sampler_log_ratio

Values = dict[str, Tensor]


def policy_metrics(objective: GRPOObjective, logps: Tensor, batch: GRPOBatch) -> Values:
    """Over the tokens that the filters leave."""
    args, token_loss, tokens = objective.args, objective.loss_type.token_loss, objective.tokens(logps, batch)
    mask, values = tokens.mask, {}
    for name, other_logps in {"kl": batch.ref_per_token_logps, "teacher_kl": batch.teacher_per_token_logps}.items():
        if other_logps is not None:
            values[name] = _mean(reference_kl(logps, or_present(other_logps, logps)), mask)
    if token_loss is policy_losses.cispo:
        values["cispo_clip_ratio"] = _mean((tokens.ratio > args.epsilon_high) & (tokens.advantages > 0), mask)
    if token_loss in (policy_losses.clipped, policy_losses.fipo):
        below = (tokens.ratio < 1 - args.epsilon) & (tokens.advantages < 0)
        above = (tokens.ratio > 1 + args.epsilon_high) & (tokens.advantages > 0)
        values |= {
            "clip_ratio/low_mean": _mean(below, mask),
            "clip_ratio/high_mean": _mean(above, mask),
            "clip_ratio/region_mean": _mean(below | above, mask),
            "clip_ratio/low_min": sequence_means(below, mask).min(),
            "clip_ratio/high_max": sequence_means(above, mask).max(),
        }
    if args.overlong_filter or args.off_policy_sequence_mask_delta is not None:
        values["masked_ratio"] = _mean(~mask, batch.completion_mask)
    return values


def sampler_metrics(objective: GRPOObjective, logps: Tensor, batch: GRPOBatch) -> Values:
    """How the sampler's log-probs differ from the trainer's at the time, if it gave any."""
    if batch.rollout_per_token_logps is None:
        return {}
    args, mask, log_ratio = objective.args, batch.completion_mask, sampler_log_ratio(logps, batch)
    values = gap_metrics(log_ratio[mask])
    if not (args.rollout_importance_sampling_mode or args.log_rollout_offpolicy_metrics):
        return values
    ratio = bounded_exp(log_ratio)
    weights = objective.rollout_weights(logps, batch) if args.rollout_importance_sampling_mode else ratio
    correction = {
        "kl": _mean(-log_ratio, mask),
        "k3_kl": _mean(ratio - ratio.log() - 1, mask),
        "ppl_ratio": bounded_exp(-sequence_means(log_ratio, mask)).mean(),
        "chi2_token": _mean(ratio**2, mask) - 1,
        "ess": _mean(weights, mask) ** 2 / _mean(weights**2, mask).clamp(min=torch.finfo().tiny),
        "is_weight_mean": _mean(weights, mask),
    }
    if mode := args.rollout_importance_sampling_mode:
        unlimited = policy_losses.rollout_weights(log_ratio, mask, mode, torch.inf)
        correction["clipped_frac"] = _mean(weights < unlimited, mask)
    return values | {f"rollout_correction/{name}": value for name, value in correction.items()}


def gap_metrics(log_ratio_N: Tensor) -> Values:
    return {"sampler_gap/mean": log_ratio_N.abs().mean(), "sampler_gap/max": log_ratio_N.abs().max()}


def entropy_metrics(entropies_B: Tensor, threshold: Tensor | None) -> Values:
    values = {"entropy/mean": entropies_B.mean(), "entropy/min": entropies_B.min(), "entropy/max": entropies_B.max()}
    return values if threshold is None else values | {"entropy/threshold": threshold}


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)
