"""The built-in sampler. Each prompt is computed once, and its pages serve all of its completions and later turns."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from swift.infer_engine.builtin import checks
from swift.infer_engine.builtin.cuda_graphs import CudaGraphs
from swift.infer_engine.builtin.decode_model import DecodeModel
from swift.infer_engine.builtin.model_runner import MAX_BURST_STEPS, ModelRunner
from swift.infer_engine.builtin.scheduler import Row, Scheduler
from swift.infer_engine.cancellation import raise_if_cancelled
from swift.kernels import onednn
from swift.model.adapters import language_model
from swift.model.attention import TreeAttention, run_backbone
from swift.model.capabilities import build_model_check_tree
from swift.model.compilation import LayerCheck, install_layer_dispatch
from swift.model.device import get_available_memory
from swift.model.experts import get_expert_copy_bytes
from swift.model.fast_paths import check_close
from swift.model.loading import get_vocab_size
from swift.model.memory import estimate_token_bytes
from swift.model.policy import Policy
from swift.rl_core.requests import Generation, GenerationRequest, SamplingParams

# Tokens decoded between two visits to the host, where finished rows leave and waiting ones join.
BURST_STEPS = {"cpu": 16, "cuda": MAX_BURST_STEPS}
TURN_BURST_STEPS = {"cpu": 4, "cuda": 8}  # fewer, because a turn may arrive at any time
PREFILL_TOKENS = {"cpu": 4096, "cuda": 16384}  # in one pass
# Shares of a GPU's available memory.
MAX_COPY_SHARE = 0.6  # for the merged weights; a larger model decodes on its own layers
MAX_RESIDENT_SHARE = 0.25  # for those and recurrent states to stay through the update, and so for graphs to stay
KV_CACHE_SHARE, PREFILL_SHARE = 0.8, 0.1  # of what the weights leave
MAX_EXPERT_COPY_BYTES = 2**30  # a larger batch runs sooner without a graph


class TreeEngine:
    def __init__(self, policy: Policy, max_rows: int = 256) -> None:
        self._policy, self._max_rows, self._device = policy, max_rows, policy.device
        self._runner: ModelRunner | None = None
        self._decode_model: DecodeModel | None = None
        self._scheduler: Scheduler | None = None
        self._finished_turns: dict[str, Generation] = {}
        self._signature: list[tuple[int, int]] = []
        self._is_resident, self._last_page_count = False, 0

    @torch.inference_mode()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.release()
        model = language_model(self._policy.model)
        signature = [(id(tensor), tensor.data_ptr()) for tensor in chain(model.parameters(), model.buffers())]
        if self._runner and signature == self._signature:
            if self._decode_model:
                self._decode_model.load_weights(weights)
            return
        self._runner = self._decode_model = None
        available, decode_model = get_available_memory(self._device), DecodeModel(model)
        max_copy_bytes = onednn.MAX_COPY_BYTES if self._device.type == "cpu" else MAX_COPY_SHARE * available
        if decode_model.copied_bytes <= max_copy_bytes:
            decode_model.load_weights(weights)
            self._decode_model, model = decode_model, decode_model.module
        self._signature, runner = signature, self._start_runner(model)
        resident_bytes = runner.state_bytes + (decode_model.copied_bytes if self._decode_model else 0)
        self._is_resident = self._device.type != "cpu" and resident_bytes <= MAX_RESIDENT_SHARE * available

    @torch.inference_mode()
    def release(self) -> None:
        self._clear_requests()
        if not self._is_resident:
            self._runner = self._decode_model = None

    def generate(self, requests: Sequence[GenerationRequest], params: SamplingParams) -> list[Generation]:
        rows = [Row(request, params) for request in requests]
        step_count = 1 if any(request.on_tokens for request in requests) else BURST_STEPS[self._device.type]
        self._get_scheduler().add_rows(rows)
        remaining = set(rows)
        while remaining:
            remaining.difference_update(self._step(step_count))
        return [row.generation for row in rows]

    def advance(self, added: Mapping[str, GenerationRequest], params: SamplingParams) -> dict[str, Generation]:
        self._get_scheduler().add_rows([Row(request, params, key) for key, request in added.items()])
        self._step(TURN_BURST_STEPS[self._device.type])
        finished, self._finished_turns = self._finished_turns, {}
        return finished

    @torch.inference_mode()
    def _get_scheduler(self) -> Scheduler:
        """The KV cache is sized from the memory that is available when the first request arrives."""
        runner = self._runner or self._start_runner(language_model(self._policy.model))
        if not self._scheduler:
            policy, available = self._policy, get_available_memory(self._device)
            max_pages = int(KV_CACHE_SHARE * available) // runner.pool.page_bytes
            self._scheduler = Scheduler(self._max_rows, max(max_pages, 1), not policy.traits.is_recurrent)
            self._prefill_tokens = min(
                PREFILL_TOKENS[self._device.type], int(PREFILL_SHARE * available) // self._token_bytes
            )
        return self._scheduler

    @torch.inference_mode()
    def _step(self, step_count: int) -> list[Row]:
        """Admit the rows that there is room for, decode a burst, and return the rows that have finished."""
        scheduler, runner = self._scheduler, self._runner
        assert scheduler and runner
        try:
            raise_if_cancelled()
            scheduler.reserve_pages(step_count)
            while prefills := scheduler.admit_rows(step_count, self._prefill_tokens):
                self._grow_pool(scheduler, runner)
                runner.prefill(prefills, len(scheduler.running) - sum(len(prefill.rows) for prefill in prefills))
            if not (rows := scheduler.running):
                return []
            self._grow_pool(scheduler, runner)
            step_count = min(step_count, *(row.remaining_tokens for row in rows))
            tokens_by_row, logprobs_by_row = runner.decode(rows, scheduler.list_shared_prefixes(), step_count)
            for row, token_ids, logprobs in zip(rows, tokens_by_row, logprobs_by_row, strict=True):
                row.generation.extend(token_ids, logprobs, row.params, row.request.max_new_tokens)
                if row.request.on_tokens:
                    row.request.on_tokens(row.generation.token_ids)
            runner.keep_rows([index for index, row in enumerate(rows) if not row.generation.finish_reason])
        except BaseException:
            self._finish_turns(scheduler.restart())
            raise
        self._finish_turns(finished := scheduler.remove_finished_rows())
        return finished

    def _finish_turns(self, rows: list[Row]) -> None:
        self._finished_turns |= {row.turn_key: row.generation for row in rows if row.turn_key is not None}

    def _grow_pool(self, scheduler: Scheduler, runner: ModelRunner) -> None:
        """The pool starts at the size that the last rollout needed, and doubles."""
        allocator, pool = scheduler.allocator, runner.pool
        if allocator.page_count > pool.page_count:
            pool.grow(min(max(allocator.page_count, 2 * pool.page_count, self._last_page_count), allocator.max_pages))

    def _clear_requests(self) -> None:
        if self._scheduler and self._runner:
            self._last_page_count = self._scheduler.allocator.page_count * 5 // 4
            self._runner.pool.release()
        self._scheduler, self._finished_turns = None, {}

    def _start_runner(self, model: Any) -> ModelRunner:
        """Build the runner on the fast paths that pass their checks. A policy's checks run once."""
        policy, device, fast_paths = self._policy, self._device, self._policy.traits.fast_paths
        shapes = policy.traits.attention_shapes.values()
        width = get_vocab_size(model.config)
        self._token_bytes = estimate_token_bytes(language_model(policy.model), policy.dtype.itemsize).inference
        fast_paths.verify("paged_attention", partial(checks.check_paged_attention, shapes, policy.dtype, device))
        fast_paths.verify("sampling", partial(checks.check_sampling, policy.head, width, policy.dtype, device))
        expert_copy_bytes = get_expert_copy_bytes(model) if fast_paths.is_candidate("cuda_graphs") else 0
        if expert_copy_bytes:
            fast_paths.disable("compiled_decoding", "Its compiled experts would wait for the host, which no graph can.")
        if fast_paths.is_candidate("compiled_decoding"):
            install_layer_dispatch(model.get_decoder())
            fast_paths.verify("compiled_decoding", partial(self._check_compiled_layers, model))
        self._runner = runner = ModelRunner(policy, model, self._max_rows)
        if "paged_attention" not in fast_paths or "sampling" not in fast_paths:
            fast_paths.disable("cuda_graphs", "They need paged_attention and sampling.")
        create_graphs = partial(CudaGraphs, device, MAX_EXPERT_COPY_BYTES // max(expert_copy_bytes, 1))
        is_captured = fast_paths.verify("cuda_graphs", lambda: self._check_graphs(runner, create_graphs()))
        self._clear_requests()
        runner.graphs = (runner.graphs or create_graphs()) if is_captured else None
        return runner

    def _check_compiled_layers(self, model: Any) -> None:
        tree, check = build_model_check_tree(self._policy), LayerCheck(model.get_decoder().config, with_gradient=False)
        run_backbone(
            model, TreeAttention(tree, self._device), run_layer=check, **self._policy.tree_inputs(tree, {}, {})
        )
        check.raise_first_error()

    def _check_graphs(self, runner: ModelRunner, graphs: CudaGraphs) -> None:
        requests = [GenerationRequest((0,) * (seed + 2), 4, seed) for seed in range(2)]
        expected = self.generate(requests, SamplingParams())
        runner.graphs, graphs.detects_syncs = graphs, True
        actual = self.generate(requests, SamplingParams())
        graphs.detects_syncs = False
        actual_logprobs, expected_logprobs = (torch.tensor([one.logprobs for one in own]) for own in (actual, expected))
        check_close([actual_logprobs], [expected_logprobs], self._policy.dtype)
