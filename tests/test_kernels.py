"""The Triton kernels without a GPU: in Triton's interpreter, and compiled ahead of time."""

import json
import os
import subprocess
import sys

import kernel_cases
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift.model.fast_paths import import_kernels
from swift.rl_core.tree import PrefixTree

pytest.importorskip("triton")
KERNEL_COUNT = 10


def run_cases(mode, labels, **variables):
    command = [sys.executable, kernel_cases.__file__, str(mode), *labels]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


def test_every_kernel_matches_its_baseline_in_the_interpreter():
    labels = [*kernel_cases.SMALL_CASES, "lora_merge:float16", *kernel_cases.ENGINE_CASES]
    assert run_cases("interpret", labels, TRITON_INTERPRET="1") == dict.fromkeys(labels)


@pytest.mark.parametrize(
    ("capability", "shapes"),
    [
        (80, ["qwen2.5-7b"]),
        (90, ["gpt-oss"]),
        *(pytest.param(own, list(kernel_cases.MODEL_SHAPES), marks=pytest.mark.thorough) for own in (80, 86, 90)),
    ],
)
def test_every_kernel_compiles_and_fits_in_shared_memory(capability, shapes):
    labels = [f"{kind}-{shape}" for shape in shapes for kind in ("tree", "paged")] + ["sampling-qwen", "lora_merge"]
    shared_bytes = run_cases(capability, labels)
    assert len(shared_bytes) == KERNEL_COUNT
    assert max(shared_bytes.values()) <= kernel_cases.SHARED_MEMORY_BYTES[capability]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=30), min_size=1, max_size=6),
    st.sampled_from([(2, 4), (4, 2), (4, 4)]),
    st.none() | st.integers(1, 12),
    st.booleans(),
)
def test_block_lists_cover_the_mask_and_only_whole_blocks_skip_it(sequences, block_sizes, window, by_key):
    tree, kernels = PrefixTree.build(sequences), import_kernels("tree_attention")
    indices, (rows, columns) = np.arange(len(tree.token_ids)), block_sizes
    mask = (indices <= indices[:, None]) & (indices[:, None] < tree.subtree_ends)
    mask &= tree.positions[:, None] - tree.positions < (window or len(indices))
    mask = np.pad(mask, [(0, -len(mask) % size) for size in block_sizes])
    blocks = mask.reshape(-1, rows, mask.shape[1] // columns, columns).swapaxes(1, 2)
    blocks = blocks.swapaxes(0, 1) if by_key else blocks
    lists = kernels.build_block_lists(tree, kernels.BlockConfig(rows, columns, 4, 2), window, by_key)
    assert sorted(lists.order) == list(range(len(blocks)))
    for index, own in enumerate(blocks):
        start, middle, stop = lists.offsets[2 * index : 2 * index + 3]
        listed = lists.indices[start:stop].tolist()
        assert own[lists.indices[start:middle]].all() and len(set(listed)) == len(listed)
        assert set(np.flatnonzero(own.any((1, 2)))) <= set(listed)
