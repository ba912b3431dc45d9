"""Prefill and decoding, on tensors that are allocated once so that CUDA graphs can read them.

R: rows, S: steps of a burst, N: packed tokens, V: vocabulary, D: hidden size.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swift.infer_engine.builtin.cuda_graphs import CudaGraphs, get_padded_size
from swift.infer_engine.builtin.sampling import TokenSampler
from swift.infer_engine.builtin.scheduler import Prefill, Row, build_paged_batch
from swift.kernels.gathered_attention import GatheredAttention
from swift.kernels.kv_pool import DecodeAttention, KVPool, PagedAttention, SharedPrefix
from swift.model.attention import TreeAttention, run_backbone
from swift.model.compilation import select_layer_runner
from swift.model.fast_paths import import_kernels
from swift.model.policy import Policy
from swift.model.recurrent import PromptMix, Run, State
from swift.rl_core.pictures import by_key
from swift.rl_core.tree import PrefixTree

MAX_BURST_STEPS = 32


class ModelRunner:
    """Row i of each per-row tensor belongs to the scheduler's running row i."""

    def __init__(self, policy: Policy, model: Any, max_rows: int) -> None:
        """`model` is the policy's language model, or a copy of it for decoding."""
        self._policy, self._model, self._device = policy, model, policy.device
        self._fast_paths, traits = policy.traits.fast_paths, policy.traits
        self.pool = KVPool(traits.attention_shapes, policy.dtype, self._device)
        self._attention: PagedAttention = GatheredAttention(self.pool, traits.rounds_scores)
        self._is_padded = "paged_attention" in self._fast_paths
        if self._is_padded:
            self._attention = import_kernels("paged_attention").TritonPagedAttention(self.pool)
        self.graphs: CudaGraphs | None = None
        capacity = get_padded_size(max_rows) if self._is_padded else max_rows
        head = replace(policy.head, projection=model.get_output_embeddings())
        self._sampler = TokenSampler(head, capacity, self._device)
        self._inputs_2R = torch.zeros(2, capacity, dtype=torch.long, device=self._device)  # tokens and positions
        self._step_1 = self._inputs_2R.new_zeros(1)
        self._tokens_SR = self._inputs_2R.new_zeros(MAX_BURST_STEPS, capacity)
        self._uniforms_SR, self._logprobs_SR = torch.ones(2, MAX_BURST_STEPS, capacity, device=self._device)
        self._states = self._allocate_states(capacity) if traits.is_recurrent else {}

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._list_states())

    def prefill(self, prefills: list[Prefill], first_index: int) -> None:
        """Cache all but the last token of these rows, which become the running rows from `first_index` on."""
        policy, firsts = self._policy, [prefill.rows[0] for prefill in prefills]
        tree, pictures = (
            PrefixTree.build([row.token_ids for row in firsts]),
            by_key([r.request.pictures for r in firsts]),
        )
        positions, states = policy.get_positions(tree, pictures), {}
        if computed := [index for index, prefill in enumerate(prefills) if prefill.start < firsts[index].cached_length]:
            rows, starts = [firsts[index] for index in computed], [prefills[index].start for index in computed]
            batch = build_paged_batch(rows, starts, [row.cached_length for row in rows])
            indices_N = np.concatenate([tree.paths[index][prefills[index].start : -1] for index in computed])
            ids_1N = tree.token_ids[None, indices_N]
            pictures = pictures if ids_1N.min() < 0 else {}  # a cached image needs no features
            mix = PromptMix((batch.stops - batch.starts).tolist())
            self._run_backbone(
                self._attention.prepare_prefill(batch),
                **policy.token_inputs(ids_1N, pictures, policy.image_features(pictures)),
                position_ids=positions[..., indices_N].to(self._device),
                mix=mix if self._states else None,
            )
            states = mix.states
        if page_copies := [pair for prefill in prefills for pair in prefill.list_page_copies()]:
            self.pool.copy_pages(page_copies)
        last_positions = positions.flatten(0, -2)[0, [path[-1] for path in tree.paths]].tolist()
        for index, (prefill, last_position) in enumerate(zip(prefills, last_positions, strict=True)):
            indices, first_index = slice(first_index, first_index + len(prefill.rows)), first_index + len(prefill.rows)
            for row_index, row in enumerate(prefill.rows, indices.start):
                row.position_shift = last_position - row.cached_length
                self._sampler.start_row(row_index, row)
            for layer_index, state in self._states.items():
                for name, tensor in state.tensors.items():
                    tensor[indices] = (
                        states[layer_index].tensors[name][computed.index(index)] if index in computed else 0
                    )

    def decode(self, rows: list[Row], prefixes: list[SharedPrefix], step_count: int) -> tuple[list[Any], list[Any]]:
        """Return up to `step_count` more tokens of each row, and their log-probs. Only the return waits for a GPU."""
        size, starts = get_padded_size(len(rows)) if self._is_padded else len(rows), [row.cached_length for row in rows]
        batch = build_paged_batch(rows, starts, [start + step_count for start in starts])
        attention = self._attention.prepare_decode(batch, prefixes, size)
        inputs_2R, uniforms_SR = np.zeros((2, size), dtype=np.int64), np.ones((step_count, size), dtype=np.float32)
        for index, row in enumerate(rows):
            inputs_2R[:, index] = row.last_token, starts[index] + row.position_shift
            uniforms_SR[:, index] = 1 - row.rng.random(step_count)
        self._inputs_2R[:, :size] = torch.from_numpy(inputs_2R)
        self._uniforms_SR[:step_count, :size] = torch.from_numpy(uniforms_SR)
        self._step_1.zero_()
        self._sampler.set_parameters([row.params for row in rows], size)
        step, is_running = partial(self._decode_step, attention, size), [True] * len(rows)
        if self.graphs:
            self.graphs.bind_tensors(self._attention.get_static_tensors())
            step = partial(self.graphs.run, size, step)
        for done_count in range(1, step_count + 1):  # noqa: B007
            step()
            if self._device.type == "cpu":  # only a CPU can read its results without waiting for them
                tokens = self._inputs_2R[0].tolist()
                is_running = [own and tokens[i] not in rows[i].params.stop_ids for i, own in enumerate(is_running)]
                if not any(is_running):
                    break
        attention.flush()
        tokens, logprobs = (x[:done_count, : len(rows)].cpu().T.tolist() for x in (self._tokens_SR, self._logprobs_SR))
        return tokens, logprobs

    def keep_rows(self, indices: list[int]) -> None:
        """Move the state of these rows to the first indices."""
        first_moved = next((new for new, old in enumerate(indices) if new != old), len(indices))
        if (tensors := [*self._list_states(), *self._sampler.list_row_states()]) and indices[first_moved:]:
            sources = torch.tensor(indices[first_moved:], device=self._device)
            for tensor in tensors:
                tensor[first_moved : len(indices)] = tensor[sources]

    def _decode_step(self, attention: DecodeAttention, size: int) -> None:
        """It reads and writes the same tensors each time, and reads no value on the host."""
        tokens_R, positions_R = self._inputs_2R[:, :size]
        attention.advance()
        # A copy, so that compiled layers see the same strides as in prefill.
        inputs = {"position_ids": positions_R[None].clone(), "mix": self._mix if self._states else None}
        hidden_RD = self._run_backbone(attention, input_ids=tokens_R[None], **inputs)[0]
        new_tokens_R, logprobs_R = self._sampler.sample(
            hidden_RD, self._uniforms_SR.index_select(0, self._step_1)[0, :size]
        )
        self._tokens_SR[:, :size].index_copy_(0, self._step_1, new_tokens_R[None])
        self._logprobs_SR[:, :size].index_copy_(0, self._step_1, logprobs_R[None])
        tokens_R.copy_(new_tokens_R)
        positions_R.add_(1)
        self._step_1.add_(1)

    def _run_backbone(self, attend: Any, **inputs: Any) -> Tensor:
        run_layer = select_layer_runner(self._fast_paths, "compiled_decoding")
        return run_backbone(self._model, attend, run_layer=run_layer, **inputs).last_hidden_state

    def _mix(self, run: Run, hidden_1RD: Tensor, layer_index: int) -> Tensor:
        views = {name: tensor[: hidden_1RD.shape[1]] for name, tensor in self._states[layer_index].tensors.items()}
        output_R1D = run(hidden_1RD.transpose(0, 1), state := State(dict(views)))
        for name, view in views.items():
            if state.tensors[name] is not view:  # the layer may have updated it in place
                view.copy_(state.tensors[name])
        return output_R1D.transpose(0, 1)

    def _allocate_states(self, capacity: int) -> dict[int, State]:
        """A pass over two tokens gives the states' shapes."""
        tree, mix = PrefixTree.build([[0, 0]]), PromptMix([2])
        inputs: dict[str, Any] = self._policy.tree_inputs(tree, {}, {}) | {"mix": mix}
        run_backbone(self._model, TreeAttention(tree, self._device), **inputs)
        return {
            index: State(
                {name: tensor.new_zeros(capacity, *tensor.shape[1:]) for name, tensor in state.tensors.items()}
            )
            for index, state in mix.states.items()
        }

    def _list_states(self) -> list[Tensor]:
        return [tensor for state in self._states.values() for tensor in state.tensors.values()]
