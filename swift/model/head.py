"""The output head, run on a few tokens at a time so that all the logits never exist at once.

N: trained tokens, D: hidden size, V: vocabulary, n: a chunk's or a tile's tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swift.model.compilation import MIN_TOKENS, call_compiled, call_with_fallback
from swift.model.fast_paths import FastPaths, check_close
from swift.rl_core.losses import TopK

# A chunk is projected at once, so it is long enough for an efficient matrix product. The fp32 arithmetic on its
# logits goes a tile at a time, so that on a CPU it stays in the cache.
CHUNK_TOKENS = {"cpu": 256, "cuda": 512}
TILE_TOKENS = {"cpu": 16, "cuda": 512}
COMPILED_CHUNK_TOKENS = 2048  # compiled code stores no float32 logits
ALIGNMENT = 128
SPARE_LOGIT = -1e9  # has no probability and, unlike -inf, leaves differences finite
_CHECKED = slice(64)  # the tokens on which the compiled head is compared with the eager one


class TokenScores(NamedTuple):
    values: Tensor  # [N], with a gradient: the teacher's loss if there is one, else the target's log-prob
    logprobs: Tensor  # [N], without one
    statistics: Tensor  # [N], without one; NaN unless one was asked for


# Log-probs [n, V], and the targets' among them, to [n].
Statistic = Callable[[Tensor, Tensor], Tensor]
# The student's log-probs [n, V], the teacher's, and the targets, to [n].
_Loss = Callable[[Tensor, Tensor | TopK, Tensor], Tensor]


class Teacher(NamedTuple):
    """A local teacher hands over hidden states. Its logits are made a chunk at a time, beside the student's."""

    head: "Head"
    hidden_ND: Tensor
    loss: _Loss

    @torch.no_grad()
    def project(self, chunk: slice) -> list[Tensor]:
        return [self.head.projection(self.hidden_ND[chunk])]

    def get_logprobs(self, projections: list[Tensor], temperature: float, width: int | None) -> Tensor:
        return self.head._to_logits(projections[0], temperature, width).log_softmax(-1)


class TopKTeacher(NamedTuple):
    """A remote one hands over its likeliest tokens at temperature 1. They are renormalised, so any other can follow."""

    top: TopK
    loss: _Loss

    def project(self, chunk: slice) -> list[Tensor]:
        return [values_NK[chunk] for values_NK in self.top]

    def get_logprobs(self, projections: list[Tensor], temperature: float, width: int | None) -> TopK:
        return TopK(projections[0], projections[1] / temperature)


# Takes some tokens' projections, their targets, and the teacher's projections for them.
_ScoreTile = Callable[..., TokenScores]


@dataclass(frozen=True)
class Head:
    """Hidden states to logits, as the model's own forward does it."""

    projection: nn.Module
    vocab_size: int  # a padded head's spare ids mean nothing, so they are never sampled or given probability
    scale: float = 1.0
    soft_cap: float | None = None
    fast_paths: FastPaths = field(default_factory=FastPaths)

    def logits(self, hidden_ND: Tensor, temperature: float = 1.0) -> Tensor:
        return self._to_logits(self.projection(hidden_ND), temperature)

    def score(
        self,
        hidden_ND: Tensor,
        targets_N: Tensor,
        temperature: float,
        teacher: Teacher | TopKTeacher | None = None,
        statistic: Statistic | None = None,
    ) -> TokenScores:
        def get_tile_inputs(chunk: slice) -> list[Tensor]:
            return [targets_N[chunk], *(teacher.project(chunk) if teacher else ())]

        scorer = _Scorer(self, temperature, teacher, statistic)
        has_gradient = torch.is_grad_enabled() and hidden_ND.requires_grad
        is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in self.projection.parameters())
        is_compiled = len(hidden_ND) >= MIN_TOKENS and self.fast_paths.verify(
            "compiled_head",
            lambda: scorer.check_compiled(hidden_ND[_CHECKED], get_tile_inputs(_CHECKED), has_gradient or is_trained),
            (has_gradient or is_trained, temperature, statistic, type(teacher)),
        )

        def score_chunk(hidden_nD: Tensor, chunk: slice) -> TokenScores:
            inputs = (self.projection(hidden_nD), *get_tile_inputs(chunk))
            paths = (scorer.score_compiled, scorer.score)
            return call_with_fallback(self.fast_paths, "compiled_head", len(hidden_nD), *paths, *inputs)

        def score_with_gradient(leaf_nD: Tensor, chunk: slice) -> tuple[TokenScores, Tensor]:
            if is_compiled:
                scores = score_chunk(leaf_nD, chunk)
                return scores, torch.autograd.grad(scores.values.sum(), leaf_nD)[0]
            projected_nV = self.projection(leaf_nD)
            scores = _by_tiles(scorer.score_in_place, buffer_nV := projected_nV.data, *get_tile_inputs(chunk))
            return scores, torch.autograd.grad(projected_nV, leaf_nD, buffer_nV)[0]

        chunks = _pieces(hidden_ND, COMPILED_CHUNK_TOKENS if is_compiled else CHUNK_TOKENS[hidden_ND.device.type])
        if is_trained:
            # The weights' gradient needs each token's share of the loss, which is not known until backward.
            parts = [checkpoint(score_chunk, hidden, chunk, use_reentrant=False) for hidden, chunk in chunks]
        elif has_gradient:
            parts = [_with_early_gradient(score_with_gradient, hidden, chunk) for hidden, chunk in chunks]
        elif is_compiled:
            parts = [score_chunk(hidden, chunk) for hidden, chunk in chunks]
        else:
            parts = [
                _by_tiles(scorer.score, self.projection(hidden), *get_tile_inputs(chunk)) for hidden, chunk in chunks
            ]
        return TokenScores(*map(torch.cat, zip(*parts, strict=True)))

    @torch.no_grad()
    def frozen(self, like_D: Tensor) -> "Head":
        """A head that keeps acting as this one does now, whichever adapter is switched on later."""
        if type(self.projection) is nn.Linear:
            return self
        origin_and_axes = torch.eye(len(like_D) + 1).to(like_D)[:, 1:]
        bias_V, columns_DV = (outputs := self.projection(origin_and_axes))[0], outputs[1:]
        plain = nn.Linear(len(columns_DV), len(bias_V), device="meta")
        plain.load_state_dict({"weight": (columns_DV - bias_V).T.contiguous(), "bias": bias_V.clone()}, assign=True)
        return replace(self, projection=plain)

    def _to_logits(self, projected_nV: Tensor, temperature: float, width: int | None = None) -> Tensor:
        """With a `width`, the spare ids below it are masked and not cut off."""
        if projected_nV.shape[-1] > (width or self.vocab_size):
            projected_nV = projected_nV[..., : width or self.vocab_size]
        logits_nV, scale = projected_nV.float(), self.scale
        if self.soft_cap:
            logits_nV, scale = torch.tanh(logits_nV * (scale / self.soft_cap)), self.soft_cap
        logits_nV = logits_nV if scale == temperature else logits_nV * (scale / temperature)
        if logits_nV.shape[-1] > self.vocab_size:
            return logits_nV.where(_list_ids(logits_nV) < self.vocab_size, SPARE_LOGIT)
        return logits_nV


@dataclass(frozen=True)
class _Scorer:
    """Projections to scores. Its methods are `_ScoreTile`s."""

    head: Head
    temperature: float
    teacher: Teacher | TopKTeacher | None
    statistic: Statistic | None

    def score(self, projected_nV: Tensor, targets_n: Tensor, *teacher_projections: Tensor) -> TokenScores:
        head, teacher, width, is_compiling = self.head, self.teacher, None, torch.compiler.is_compiling()
        if is_compiling and not isinstance(teacher, TopKTeacher):  # a GPU reads a row of odd length value by value
            widths = [tensor.shape[1] for tensor in (projected_nV, *teacher_projections)]
            width = min(*widths, head.vocab_size + -head.vocab_size % ALIGNMENT)
        logprobs_nV = head._to_logits(projected_nV, self.temperature, width).log_softmax(-1)
        if is_compiling and projected_nV.requires_grad:  # the backward of a gather would store a tensor of zeros
            values_n = logprobs_nV.where(_list_ids(logprobs_nV) == targets_n[:, None], 0).sum(-1)
        else:
            values_n = logprobs_nV.gather(-1, targets_n[:, None])[:, 0]
        chosen_n = values_n.detach()
        statistics_n = self.statistic(logprobs_nV.detach(), chosen_n) if self.statistic else chosen_n * torch.nan
        if teacher:
            teacher_logprobs = teacher.get_logprobs(list(teacher_projections), self.temperature, width)
            values_n = teacher.loss(logprobs_nV, teacher_logprobs, targets_n)
        return TokenScores(values_n, chosen_n, statistics_n)

    def score_compiled(self, projected_nV: Tensor, *inputs: Tensor) -> TokenScores:
        # A view would bring guards on the tensor that it is a part of.
        inputs = tuple(tensor.clone() if tensor._is_view() else tensor for tensor in inputs)
        return call_compiled(_Scorer.score, len(projected_nV), self, projected_nV, *inputs, split_reductions=False)

    def score_in_place(self, projected_nV: Tensor, *inputs: Tensor) -> TokenScores:
        """Also overwrite the projections with the gradient of the values."""
        head = self.head
        if not (self.teacher or head.soft_cap):
            return _by_formula(projected_nV, inputs[0], head.vocab_size, head.scale / self.temperature, self.statistic)
        scores = self.score(leaf_nV := projected_nV.detach().requires_grad_(), *inputs)
        projected_nV.copy_(torch.autograd.grad(scores.values.sum(), leaf_nV)[0])
        return scores

    def check_compiled(self, hidden_nD: Tensor, inputs: list[Tensor], with_gradient: bool) -> None:
        def compute_results(score_tile: _ScoreTile) -> list[Tensor]:
            scores = score_tile(leaf_nV := projected_nV.clone().requires_grad_(with_gradient), *inputs)
            gradients = torch.autograd.grad(scores.values.sum(), leaf_nV) if with_gradient else ()
            return [*(values.nan_to_num() for values in scores), *gradients]

        with torch.no_grad():
            projected_nV = self.head.projection(hidden_nD)
            # A student that equals its teacher, or is certain of its tokens, has only rounding errors to compare.
            projected_nV = projected_nV.roll(1, 1)
        check_close(compute_results(self.score_compiled), compute_results(self.score), projected_nV.dtype)


def _with_early_gradient(
    score_with_gradient: Callable[[Tensor, slice], tuple[TokenScores, Tensor]], hidden_nD: Tensor, chunk: slice
) -> TokenScores:
    """A token's value depends on its own hidden state alone, so one gradient of their sum holds every token's.

    It is taken now, while the logits exist. Backward then only scales it.
    """
    scores, gradient_nD = score_with_gradient(hidden_nD.detach().requires_grad_(), chunk)
    zeros_n = torch.linalg.vecdot(hidden_nD - hidden_nD.detach(), gradient_nD)
    return scores._replace(values=scores.values.detach() + zeros_n)


def _list_ids(logits_nV: Tensor) -> Tensor:
    return torch.arange(logits_nV.shape[-1], device=logits_nV.device)


def _by_tiles(score_tile: _ScoreTile, projected_nV: Tensor, *inputs: Tensor) -> TokenScores:
    # Into one tensor: small ones between the large would keep the allocator from reusing those.
    scores_3n = projected_nV.new_empty(3, len(projected_nV), dtype=torch.float32)
    for projected, tile in _pieces(projected_nV, TILE_TOKENS[projected_nV.device.type]):
        scores_3n[:, tile] = torch.stack(score_tile(projected, *(tensor[tile] for tensor in inputs))).detach()
    return TokenScores(*scores_3n)


def _by_formula(
    projected_nV: Tensor, targets_n: Tensor, vocab_size: int, scale: float, statistic: Statistic | None
) -> TokenScores:
    """A log-prob's gradient by the logits is its one-hot vector less the probabilities."""
    used_nV = projected_nV[:, :vocab_size]
    logits_nV = used_nV.to(torch.float32, copy=True)
    probs_nV = (logits_nV if scale == 1 else logits_nV.mul_(scale)).softmax(-1)
    normalisers_n1 = logits_nV.amax(-1, keepdim=True) - probs_nV.amax(-1, keepdim=True).log()  # these cannot underflow
    chosen_n = (logits_nV.gather(-1, targets_n[:, None]) - normalisers_n1)[:, 0]
    statistics_n = statistic(logits_nV.sub_(normalisers_n1), chosen_n) if statistic else chosen_n * torch.nan
    used_nV.copy_(probs_nV.mul_(-scale))
    used_nV.scatter_(1, targets_n[:, None], (-scale * chosen_n.expm1())[:, None].to(used_nV.dtype))
    projected_nV[:, vocab_size:] = 0
    return TokenScores(chosen_n, chosen_n, statistics_n)


def entropy(logprobs_nV: Tensor, chosen_n: Tensor) -> Tensor:
    return -torch.linalg.vecdot(logprobs_nV.exp(), logprobs_nV)


def is_likeliest(logprobs_nV: Tensor, chosen_n: Tensor) -> Tensor:
    """Tokens that tie share the credit, or a model with uniform logits would always be right."""
    tie_counts_n = (logprobs_nV - chosen_n[:, None]).sign_().add_(1).sum(-1)  # if no token is likelier
    return (logprobs_nV.amax(-1) == chosen_n) / tie_counts_n.nan_to_num(1).clamp(min=1)


def _pieces(tokens: Tensor, size: int) -> list[tuple[Tensor, slice]]:
    return [(piece, slice(index * size, (index + 1) * size)) for index, piece in enumerate(tokens.split(size))]
