"""The built-in sampler on a model of its own, so that a server needs no vLLM."""

from collections.abc import Iterable, Mapping, Sequence
from contextvars import Context
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swift.infer_engine.cancellation import raise_if_cancelled
from swift.infer_engine.chat_engine import DEFAULT_MAX_ROWS, built_in_engine, sync_engine
from swift.infer_engine.protocol import Engine, EngineInfo
from swift.model.export import architecture_checksum
from swift.model.head import CHUNK_TOKENS
from swift.model.probe import build_policy
from swift.rl_core.packing import in_order, pack_rows
from swift.rl_core.requests import Generation, GenerationRequest, SamplingParams, ScoreRequest, Scores
from swift.rl_core.tree import PrefixTree
from swift.utils.errors import UserError

SCORED_TOKENS = 4096  # in one pass


class OwnCopyEngine:
    def __init__(
        self, model: PreTrainedModel, vocab_size: int, context_length: int | None, fast_kernels: bool = True
    ) -> None:
        self._model, self._policy = model, build_policy(model, vocab_size, fast_kernels=fast_kernels)
        self._sampler, self._is_sampler_current = built_in_engine(self._policy, DEFAULT_MAX_ROWS), False
        self._info = EngineInfo(
            model.name_or_path, architecture_checksum(model), str(model.dtype), False, context_length
        )

    def info(self) -> EngineInfo:
        return self._info

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: str = "") -> None:
        self.release()
        own = self._model.state_dict()
        for name, weight in weights:
            own[name].copy_(weight)
        self._info = replace(self._info, weight_version=version)

    def generate(self, requests: Sequence[GenerationRequest], params: SamplingParams) -> list[Generation]:
        return list(map(self._stamped, self._current_sampler(params).generate(requests, params)))

    def advance(self, added: Mapping[str, GenerationRequest], params: SamplingParams) -> dict[str, Generation]:
        return {key: self._stamped(one) for key, one in self._current_sampler(params).advance(added, params).items()}

    def _current_sampler(self, params: SamplingParams) -> Engine:
        if params.regex:
            raise UserError("The built-in sampler cannot follow --structured_outputs_regex. Serve with vLLM.")
        if not self._is_sampler_current:
            # An empty context has no cancel event, which would fail the fast paths' checks and so disable them.
            Context().run(sync_engine, self._sampler, self._policy)
            self._is_sampler_current = True
        return self._sampler

    def _stamped(self, generation: Generation) -> Generation:
        return replace(generation, weight_version=self._info.weight_version)

    def release(self) -> None:
        self._sampler.release()
        self._is_sampler_current = False

    def score(self, requests: Sequence[ScoreRequest], top_k: int = 0, temperature: float = 1.0) -> list[Scores]:
        parts = pack_rows([request.token_ids for request in requests], SCORED_TOKENS)
        return in_order(parts, (self._score_pass([requests[i] for i in part], top_k, temperature) for part in parts))

    @torch.no_grad()
    def _score_pass(self, requests: list[ScoreRequest], top_k: int, temperature: float) -> list[Scores]:
        raise_if_cancelled()
        device, tree = self._policy.device, PrefixTree.build([request.token_ids[:-1] for request in requests])
        paths = [torch.as_tensor(path[one.start - 1 :]) for one, path in zip(requests, tree.paths, strict=True)]
        hidden_ND = self._policy.hidden_states(tree=tree, read_at=torch.cat(paths).to(device))
        return [
            self._scores(own_nD, torch.tensor(one.token_ids[one.start :], device=device), top_k, temperature)
            for one, own_nD in zip(requests, hidden_ND.split(list(map(len, paths))), strict=True)
        ]

    def _scores(self, hidden_ND: Tensor, targets_N: Tensor, top_k: int, temperature: float) -> Scores:
        parts, size = [], CHUNK_TOKENS[hidden_ND.device.type]
        for hidden_nD, targets_n in zip(hidden_ND.split(size), targets_N.split(size), strict=True):
            logprobs_nV = self._policy.head.logits(hidden_nD, temperature).log_softmax(-1)
            top = logprobs_nV.topk(min(top_k, logprobs_nV.shape[-1]))
            parts.append((logprobs_nV.gather(-1, targets_n[:, None])[:, 0], top.indices, top.values))
        return Scores(*(torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)))
