"""Compares the sampler's kernels with their baselines, on random inputs of a model's shapes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swift.infer_engine.builtin.sampling import draw_tokens
from swift.kernels.attention import AttentionShape
from swift.kernels.gathered_attention import GatheredAttention
from swift.kernels.kv_pool import PAGE_SIZE, KVPool, PagedBatch, SharedPrefix
from swift.model.capabilities import create_attention_inputs, with_short_windows
from swift.model.fast_paths import MismatchError, check_close, import_kernels
from swift.model.head import Head
from swift.rl_core.requests import SamplingParams

SHARED_PAGES, ROW_PAGES, DECODE_STEPS = 13, 20, 2
CHECKED_PARAMS = [
    SamplingParams(),
    SamplingParams(0.7, top_k=1),
    SamplingParams(1.3, top_k=20, top_p=0.9),
    SamplingParams(top_p=0.8, min_p=0.05, repetition_penalty=1.5),
]


def check_paged_attention(shapes: Iterable[AttentionShape], dtype: torch.dtype, device: torch.device) -> None:
    """Prefill and decode three rows that share a prefix and one that does not, and compare outputs and pools."""
    page_table = 1 + np.random.default_rng(0).permutation(4 * ROW_PAGES).astype(np.int32).reshape(4, -1)
    page_table[[2, 3], :SHARED_PAGES] = page_table[0, :SHARED_PAGES]
    shared = SHARED_PAGES * PAGE_SIZE
    starts, stops = np.array([0, 0, shared, shared]), np.array([shared + 15, 21, shared + 1, shared + 90])

    def compute_results(shape: AttentionShape, is_baseline: bool) -> list[Tensor]:
        pool, generator = KVPool({0: shape}, torch.float32 if is_baseline else dtype, device), torch.Generator(device)
        pool.grow(page_table.size + 1)
        generator.manual_seed(0)
        kernels = import_kernels("paged_attention")
        backend: Any = (
            GatheredAttention(pool, rounds_scores=False) if is_baseline else kernels.TritonPagedAttention(pool)
        )
        states, terms = create_attention_inputs(shape, int(sum(stops - starts)), dtype, generator)
        results = [
            backend.prepare_prefill(PagedBatch(page_table, starts, stops))(*(x.to(pool.dtype) for x in states), terms)
        ]
        batch = PagedBatch(page_table, stops, stops + DECODE_STEPS)
        attend = backend.prepare_decode(batch, [SharedPrefix([0, 2, 3], shared)], 8)
        for _ in range(DECODE_STEPS):
            states, _ = create_attention_inputs(shape, 8, dtype, generator)
            attend.advance()
            results.append(attend(*(x[:, :, :4].float() if is_baseline else x for x in states), terms)[:, :4])
        attend.flush()
        slots = torch.as_tensor(batch.get_slots(*batch.list_tokens(starts)), device=device)
        return results + [tensor[slots] for tensor in pool.layers[0]]

    for shape in with_short_windows(shapes):
        check_close(compute_results(shape, is_baseline=False), compute_results(shape, is_baseline=True), dtype)


def check_sampling(head: Head, width: int, dtype: torch.dtype, device: torch.device, rows_per_params: int = 8) -> None:
    """`width` is that of the head's output, with its spare ids."""
    params, generator = CHECKED_PARAMS * rows_per_params, torch.Generator(device).manual_seed(0)
    projected_RV = (torch.randn(len(params), width, generator=generator, device=device) * 4 / head.scale).to(dtype)
    uniforms_R = 1 - torch.rand(len(params), generator=generator, device=device)
    seen_RV = torch.rand(len(params), head.vocab_size, generator=generator, device=device) < 0.3
    expected, head, kernels = [], replace(head, projection=nn.Identity()), import_kernels("sampling")
    for projected_1V, uniform_1, seen_1V, own in zip(
        *(x.split(1) for x in (projected_RV, uniforms_R, seen_RV)), params, strict=True
    ):
        expected.append(draw_tokens(head.logits(projected_1V, own.temperature), uniform_1, own, seen_1V.clone()))
    inputs = (projected_RV, uniforms_R, kernels.pack_parameters(params).to(device), seen_RV)
    tokens_R, logprobs_R = kernels.sample_tokens(*inputs, head.vocab_size, head.scale, head.soft_cap)
    expected_tokens_R, expected_logprobs_R = map(torch.cat, zip(*expected, strict=True))
    is_equal_R = tokens_R == expected_tokens_R
    if is_equal_R.float().mean() < 0.9:  # a quantile within rounding of a boundary may fall on its other side
        raise MismatchError(f"{int((~is_equal_R).sum())} of {len(params)} tokens differ from the baseline's.")
    check_close([logprobs_R[is_equal_R]], [expected_logprobs_R[is_equal_R]], torch.float32)
