"""Hidden states to sampled tokens. The functions are the baseline of `kernels/sampling.py`. R: rows, V: vocabulary."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from swift.infer_engine.builtin.scheduler import Row
from swift.model.fast_paths import import_kernels
from swift.model.head import Head
from swift.rl_core.packing import group_indices
from swift.rl_core.requests import SamplingParams

BLOCK = 256


class TokenSampler:
    """Samples one token for each running row, under that row's own parameters."""

    def __init__(self, head: Head, capacity: int, device: torch.device) -> None:
        self._head, self._uses_kernel = head, "sampling" in head.fast_paths
        self._parameters_R5 = torch.zeros(capacity, 5, device=device)
        self._seen_RV = torch.empty(capacity, head.vocab_size, dtype=torch.bool, device=device)  # for penalties
        self._params: list[SamplingParams] = []

    def start_row(self, index: int, row: Row) -> None:
        seen_1V = seen_tokens((own.token_ids for own in [row]), row.params, self._head.vocab_size, self._seen_RV.device)
        if seen_1V is not None:
            self._seen_RV[index] = seen_1V[0]

    def list_row_states(self) -> list[Tensor]:
        return [self._seen_RV] if any(params.repetition_penalty != 1 for params in self._params) else []

    def set_parameters(self, params: list[SamplingParams], padded_size: int) -> None:
        self._params = params + [SamplingParams()] * (padded_size - len(params))
        if self._uses_kernel:
            self._parameters_R5[:padded_size] = import_kernels("sampling").pack_parameters(self._params)
        else:
            self._groups = group_indices(self._params)

    def sample(self, hidden_RD: Tensor, uniforms_R: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's token and its unfiltered log-prob."""
        head, seen_RV = self._head, self._seen_RV[: len(hidden_RD)]
        if self._uses_kernel:
            inputs = (head.projection(hidden_RD), uniforms_R, self._parameters_R5, seen_RV)
            return import_kernels("sampling").sample_tokens(*inputs, head.vocab_size, head.scale, head.soft_cap)
        tokens_R, logprobs_R = torch.empty_like(uniforms_R, dtype=torch.long), torch.empty_like(uniforms_R)
        for group in self._groups:
            rows, params = group if self._groups[1:] else slice(None), self._params[group[0]]
            own_seen_RV = seen_RV[rows] if params.repetition_penalty != 1 else None
            logits_RV = head.logits(hidden_RD[rows], params.temperature)
            tokens_R[rows], logprobs_R[rows] = draw_tokens(logits_RV, uniforms_R[rows], params, own_seen_RV)
            if own_seen_RV is not None and self._groups[1:]:
                seen_RV[rows] = own_seen_RV
        return tokens_R, logprobs_R


def uniform_draws(generators: Sequence[np.random.Generator], steps: int, device: torch.device) -> Tensor:
    """[steps, R] numbers in (0, 1], each row's from its own generator, whatever the device and the other rows."""
    return torch.tensor(np.stack([1 - rng.random(steps) for rng in generators], 1), dtype=torch.float32, device=device)


def seen_tokens(
    texts: Iterable[Sequence[int]], params: SamplingParams, vocab_size: int, device: torch.device
) -> Tensor | None:
    """[R, V], true for the tokens in each row's text. None if there is no penalty to need it."""
    if params.repetition_penalty == 1:
        return None
    ids_RL = pad_sequence([torch.tensor(text) for text in texts], batch_first=True, padding_value=vocab_size)
    seen_RV = torch.zeros(len(ids_RL), vocab_size + 1, dtype=torch.bool, device=device)
    return seen_RV.scatter_(1, ids_RL.where((ids_RL >= 0) & (ids_RL < vocab_size), vocab_size).to(device), True)[:, :-1]


def draw_tokens(
    tempered_logits_RV: Tensor, uniform_R: Tensor, params: SamplingParams, seen_RV: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The token at each row's quantile of the filtered distribution, and its unfiltered log-prob. Adds to `seen_RV`."""
    drawn_from_RV = probs_RV = tempered_logits_RV.softmax(-1)
    if seen_RV is not None:
        factors_RV = torch.where(tempered_logits_RV < 0, params.repetition_penalty, 1 / params.repetition_penalty)
        drawn_from_RV = torch.where(seen_RV, tempered_logits_RV * factors_RV, tempered_logits_RV).softmax(-1)
    tokens_R1 = quantiles(filtered(drawn_from_RV, params), uniform_R[:, None])
    if seen_RV is not None:
        seen_RV.scatter_(1, tokens_R1, True)
    return tokens_R1[:, 0], probs_RV.gather(-1, tokens_R1)[:, 0].log()


def quantiles(weights_RV: Tensor, levels_R1: Tensor) -> Tensor:
    """The first index at which the running sum reaches this share of the total, for shares in (0, 1].

    A running sum cannot be vectorised, so one over blocks finds the block, and one within that finds the index.
    """
    rows, size = weights_RV.shape
    blocks_RBK = (F.pad(weights_RV, (0, -size % BLOCK)) if size % BLOCK else weights_RV).reshape(rows, -1, BLOCK)
    block_R1, levels_R1 = _search(blocks_RBK.sum(-1), levels_R1)
    index_R1, _ = _search(blocks_RBK.gather(1, block_R1[..., None].expand(-1, 1, BLOCK))[:, 0], levels_R1)
    return (block_R1 * BLOCK + index_R1).clamp_(max=size - 1)


def _search(weights_RX: Tensor, levels_R1: Tensor) -> tuple[Tensor, Tensor]:
    """Also the share of that index's own weight which the level takes."""
    sums_RX = F.pad(weights_RX, (1, 0)).cumsum(-1, dtype=torch.float64)
    target_R1 = levels_R1 * sums_RX[:, -1:]
    # NaN sorts past the end; its log-prob reports it.
    index_R1 = torch.searchsorted(sums_RX, target_R1).clamp_(1, weights_RX.shape[1]) - 1
    below_R1, above_R1 = sums_RX.gather(1, index_R1), sums_RX.gather(1, index_R1 + 1)
    return index_R1, (target_R1 - below_R1) / (above_R1 - below_R1)


def filtered(probs_RV: Tensor, params: SamplingParams) -> Tensor:
    """Zeroes what top-k, then top-p, then min-p leave out. Ties with the last token kept stay in."""

    def from_floor(floor_R1: Tensor) -> Tensor:
        return torch.where(probs_RV >= floor_R1, probs_RV, 0)

    if 0 < params.top_k < probs_RV.shape[-1]:
        probs_RV = from_floor(probs_RV.topk(params.top_k).values[:, -1:])
    if params.top_p < 1:
        falling_RV = probs_RV.sort(descending=True).values
        cumulative_RV = falling_RV.cumsum(-1)
        last_kept_R1 = (cumulative_RV < params.top_p * cumulative_RV[:, -1:]).sum(-1, keepdim=True)
        probs_RV = from_floor(falling_RV.gather(-1, last_kept_R1))
    if params.min_p > 0:
        probs_RV = from_floor(params.min_p * probs_RV.amax(-1, keepdim=True))
    return probs_RV
