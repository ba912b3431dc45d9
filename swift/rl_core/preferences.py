"""DPO's losses. P: pairs, N: their trained tokens, chosen then rejected, pair after pair."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from swift.arguments import DPOConfig
from swift.rl_core.losses import as_padded, bounded_exp


class Pairs(NamedTuple):
    """Each response's log-prob less the reference's, and its length. All are [P]."""

    chosen: Tensor
    rejected: Tensor
    chosen_length: Tensor
    rejected_length: Tensor

    @property
    def margin(self) -> Tensor:
        return self.chosen - self.rejected


def response_logps(logps_N: Tensor, lengths_P2: Tensor, tail_weight: float = 1.0) -> Tensor:
    """[P, 2] sums, in which the tokens beyond the shorter response's length count `tail_weight`."""
    places_T = torch.arange(int(lengths_P2.max()), device=logps_N.device)
    logps_P2T = as_padded(logps_N, places_T < lengths_P2[..., None])
    return (logps_P2T * torch.where(places_T < lengths_P2.amin(1)[:, None, None], 1.0, tail_weight)).sum(-1)


def _sigmoid(pairs: Pairs, args: DPOConfig, flipped_sign: int = 1) -> Tensor:
    score, doubt = args.beta * pairs.margin, args.label_smoothing
    return -(1 - doubt) * logsigmoid(score) - flipped_sign * doubt * logsigmoid(-score)


def _ipo(pairs: Pairs, args: DPOConfig) -> Tensor:
    margin = pairs.chosen / pairs.chosen_length.clamp(min=1) - pairs.rejected / pairs.rejected_length.clamp(min=1)
    return (margin - 0.5 / args.beta) ** 2


def _nca(pairs: Pairs, args: DPOConfig) -> Tensor:
    chosen, rejected = args.beta * pairs.chosen, args.beta * pairs.rejected
    return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2


def _discopop(pairs: Pairs, args: DPOConfig) -> Tensor:
    score = args.beta * pairs.margin
    return torch.lerp(-logsigmoid(score), bounded_exp(-score), (score / args.discopop_tau).sigmoid())


# By --loss_type: each pair's loss.
PREFERENCE_LOSSES: dict[str, Callable[[Pairs, DPOConfig], Tensor]] = {
    "sigmoid": _sigmoid,
    "robust": lambda p, args: _sigmoid(p, args, flipped_sign=-1) / (1 - 2 * args.label_smoothing),
    "hinge": lambda p, args: (1 - args.beta * p.margin).relu(),
    "ipo": _ipo,
    "nca_pair": _nca,
    "sppo_hard": lambda p, args: (p.chosen - 0.5 / args.beta) ** 2 + (p.rejected + 0.5 / args.beta) ** 2,
    "apo_zero": lambda p, args: (-args.beta * p.chosen).sigmoid() + (args.beta * p.rejected).sigmoid(),
    "apo_down": lambda p, args: (args.beta * p.chosen).sigmoid() + (-args.beta * p.margin).sigmoid(),
    "discopop": _discopop,
}
