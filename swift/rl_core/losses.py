"""The terms that objectives are made of. B: samples, T: trained tokens, N: tokens of many samples, V: vocabulary."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_LOG_RATIO = 20.0  # bounded before exp: an overflow would give a NaN gradient even where the loss is clipped
MAX_KL = 10.0
IMPOSSIBLE = -1e4  # a log-prob of no weight that, unlike -inf, leaves differences finite


class TopK(NamedTuple):
    ids_NK: Tensor
    logps_NK: Tensor


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def reference_kl(logps: Tensor, ref_logps: Tensor) -> Tensor:
    """The k3 estimate of KL(policy || reference)."""
    log_ratio = (ref_logps - logps).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=MAX_KL)


def as_padded(values_N: Tensor, mask_BT: Tensor) -> Tensor:
    """Values of the trained tokens, from sample after sample to [B, T]."""
    return values_N.new_zeros(mask_BT.shape).masked_scatter(mask_BT, values_N)


def sequence_means(values_BT: Tensor, mask_BT: Tensor) -> Tensor:
    """[B, 1], and 0 for a sequence with no tokens."""
    return torch.where(mask_BT, values_BT, 0).sum(-1, keepdim=True) / mask_BT.sum(-1, keepdim=True).clamp(min=1)


def supervised_loss(logps: Tensor, by_uncertainty: bool) -> Tensor:
    """Cross-entropy. CHORD's phi spares the tokens that the policy is sure of, and those that it finds foreign."""
    probs = logps.detach().exp()
    return -logps * (probs * (1 - probs) if by_uncertainty else 1)


def distillation_loss(
    student_logps_NV: Tensor,
    teacher: Tensor | TopK,
    targets_N: Tensor,
    *,
    beta: float,
    top_k: int | None = None,
    sft_alpha: float = 0.0,
    temperature: float = 1.0,
    stop_ids_S: Tensor | None = None,
) -> Tensor:
    """The divergence, plus `sft_alpha` times the targets' cross-entropy with the log-probs' `temperature` undone.

    In the divergence, the tokens `stop_ids_S` are one event.
    """
    logps_NV = student_logps_NV
    if stop_ids_S is not None:
        logps_NV = _merge_stop_tokens(logps_NV, stop_ids_S)
        if isinstance(teacher, Tensor):
            teacher = _merge_stop_tokens(teacher, stop_ids_S)
        else:
            teacher = _merge_top_stop_tokens(teacher, stop_ids_S, spare_id=logps_NV.shape[-1])
    if top_k and isinstance(teacher, Tensor) and top_k < teacher.shape[-1]:
        teacher = TopK(*reversed(teacher.topk(top_k)))
    if isinstance(teacher, Tensor):
        loss_N = generalized_jsd(logps_NV, teacher, beta)
    else:
        is_spare_NK = teacher.ids_NK >= logps_NV.shape[-1]
        sides = (logps_NV.gather(-1, teacher.ids_NK.masked_fill(is_spare_NK, 0)), teacher.logps_NK)
        student_NK, teacher_NK = (side.masked_fill(is_spare_NK, IMPOSSIBLE).log_softmax(-1) for side in sides)
        loss_N = generalized_jsd(student_NK, teacher_NK, beta)
    if sft_alpha:
        loss_N = loss_N + sft_alpha * F.cross_entropy(student_logps_NV * temperature, targets_N, reduction="none")
    return loss_N


def _merge_stop_tokens(logps_NV: Tensor, stop_ids_S: Tensor) -> Tensor:
    """Move the probability of all stop tokens to the first."""
    stop_logps_NS = logps_NV.index_select(-1, stop_ids_S)
    merged_NS = F.pad(stop_logps_NS.logsumexp(-1, keepdim=True), (0, len(stop_ids_S) - 1), value=IMPOSSIBLE)
    return logps_NV.index_copy(-1, stop_ids_S, merged_NS)


def _merge_top_stop_tokens(top: TopK, stop_ids_S: Tensor, spare_id: int) -> TopK:
    """A row's first stop token stands for all of its stop tokens, and the others become `spare_id`."""
    is_stop_NK = (top.ids_NK[..., None] == stop_ids_S).any(-1)
    is_first_NK = is_stop_NK & (is_stop_NK.cumsum(-1) == 1)
    total_N1 = top.logps_NK.where(is_stop_NK, IMPOSSIBLE).logsumexp(-1, keepdim=True)
    ids_NK = torch.where(is_first_NK, stop_ids_S[:1], top.ids_NK.masked_fill(is_stop_NK, spare_id))
    return TopK(ids_NK, torch.where(is_first_NK, total_N1, top.logps_NK))


def generalized_jsd(student_logps_NV: Tensor, teacher_logps_NV: Tensor, beta: float) -> Tensor:
    """beta KL(P || M) + (1 - beta) KL(Q || M), for teacher P, student Q and M = beta P + (1 - beta) Q.

    At the ends, where that is zero, beta 0 is KL(P || Q) and beta 1 is KL(Q || P).
    """
    if beta == 0:
        return _kl(teacher_logps_NV.exp(), teacher_logps_NV, student_logps_NV)
    # Q and M each sum to 1, so the gradients through log Q and log M sum to 0. Only Q itself needs one.
    student_NV, fixed_student_logps_NV = student_logps_NV.exp(), student_logps_NV.detach()
    if beta == 1:
        return _kl(student_NV, fixed_student_logps_NV, teacher_logps_NV)
    teacher_NV = teacher_logps_NV.exp()
    mixture_logps_NV = student_NV.detach().lerp(teacher_NV, beta).clamp_(min=torch.finfo(torch.float32).tiny).log_()
    teacher_kl_N = _kl(teacher_NV, teacher_logps_NV, mixture_logps_NV)
    return beta * teacher_kl_N + (1 - beta) * _kl(student_NV, fixed_student_logps_NV, mixture_logps_NV)


def _kl(probs_NV: Tensor, logps_NV: Tensor, other_logps_NV: Tensor) -> Tensor:
    return torch.linalg.vecdot(probs_NV, logps_NV - other_logps_NV)
