"""Comparisons of each Triton kernel with its baseline.

A GPU runs them in tests/gpu. Without one, `python kernel_cases.py interpret NAME` runs a case in Triton's interpreter,
given TRITON_INTERPRET=1, and `python kernel_cases.py 80 NAME` compiles it for that architecture. Triton chooses its
mode as it is imported, so each needs a process of its own.
"""

import json
import sys
from contextlib import suppress
from functools import partial

import tiny
import torch

from swift.infer_engine import GenerateEngine, TreeEngine
from swift.infer_engine.builtin.checks import check_paged_attention, check_sampling
from swift.infer_engine.chat_engine import sync_engine
from swift.kernels.attention import AttentionShape
from swift.model.capabilities import check_lora_merge, check_tree_attention
from swift.model.fast_paths import CANDIDATES_BY_DEVICE, MismatchError, import_kernels
from swift.model.head import Head
from swift.model.probe import build_policy
from swift.rl_core.requests import GenerationRequest, SamplingParams

SMALL_SHAPES = {
    "grouped": AttentionShape(6, 2, 16, 16, 0.3),
    "window_cap_sinks": AttentionShape(2, 1, 24, 8, 0.3, window=70, soft_cap=2.0, has_sinks=True),
}
MODEL_SHAPES = {
    "qwen2.5-0.5b": AttentionShape(14, 2, 64, 64, 64**-0.5),
    "qwen2.5-7b": AttentionShape(28, 4, 128, 128, 128**-0.5),
    "gemma2": AttentionShape(8, 4, 256, 256, 256**-0.5, window=4096, soft_cap=50.0),
    "gpt-oss": AttentionShape(64, 8, 64, 64, 64**-0.5, window=128, has_sinks=True),
    "deepseek": AttentionShape(16, 16, 192, 128, 192**-0.5),
}
# The most that a block may use.
SHARED_MEMORY_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


def compare_sampling(vocab_size, width, scale, soft_cap, dtype, device):
    check_sampling(Head(torch.nn.Identity(), vocab_size, scale, soft_cap), width, dtype, device, rows_per_params=3)


def compare_engines(family, dtype, device):
    """The built-in sampler on the Triton kernels, with padding rows and a shared prompt, against `model.generate`."""
    CANDIDATES_BY_DEVICE[device.type] = ("lora_merge", "paged_attention", "sampling")
    policy = build_policy(tiny.model(family, lora=True, num_attention_heads=2, num_key_value_heads=1), tiny.VOCAB_SIZE)
    for name in CANDIDATES_BY_DEVICE[device.type]:
        policy.traits.fast_paths.verify(name, lambda: None)  # other cases run the checks
    import_kernels("paged_attention").MAX_SPLITS = 2
    prompt, params = tuple(range(3, 63)), SamplingParams(0.8, repetition_penalty=1.5)
    requests = [GenerationRequest(ids, 3 + 2 * seed, seed) for seed, ids in enumerate([prompt, (5,), prompt])]
    sync_engine(engine := TreeEngine(policy), policy)
    actual, expected = (own.generate(requests, params) for own in (engine, GenerateEngine(policy)))
    assert [one.token_ids for one in actual] == [one.token_ids for one in expected]
    tiny.assert_same([one.logprobs for one in actual], [one.logprobs for one in expected])


def list_attention_cases(shapes):
    checks = {"tree": check_tree_attention, "paged": check_paged_attention}
    return {
        f"{kind}-{name}": partial(check, [shape]) for kind, check in checks.items() for name, shape in shapes.items()
    }


# Each takes a dtype and a device.
SMALL_CASES = list_attention_cases(SMALL_SHAPES) | {
    "sampling": partial(compare_sampling, 9000, 9088, 1.0, None),
    "sampling-capped": partial(compare_sampling, 259, 259, 0.25, 9.0),
    "lora_merge": check_lora_merge,
}
MODEL_CASES = list_attention_cases(MODEL_SHAPES) | {
    "sampling-qwen": partial(compare_sampling, 151665, 151936, 1.0, None)
}
ENGINE_CASES = {f"engine-{family}": partial(compare_engines, family) for family in ("llama", "qwen3_5_text")}
CASES = SMALL_CASES | MODEL_CASES | ENGINE_CASES


def compile_cases(capability, names):
    """Return the shared memory of each kernel that the cases launch, compiled with their own arguments and not run."""
    import triton
    from triton.backends.compiler import GPUTarget

    class CompilingDriver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self, *arguments):
            return 0

        get_current_stream = get_current_device

    def compile_kernel(kernel, grid, *arguments, **options):
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        assert compiled.asm["cubin"]
        shared_bytes[compiled.name] = max(shared_bytes.get(compiled.name, 0), compiled.metadata.shared)

    shared_bytes = {}
    triton.runtime.driver.set_active(CompilingDriver())
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(compile_kernel, kernel, grid)
    import_kernels("online_softmax").get_shared_memory_bytes = lambda device: SHARED_MEMORY_BYTES[capability]
    for name, _, dtype in (name.partition(":") for name in names):
        with suppress(MismatchError):  # nothing has computed the outputs
            CASES[name](getattr(torch, dtype or "bfloat16"), torch.device("cpu"))
    return shared_bytes


def interpret_cases(names):
    """Return each case's error, or None. The interpreter has no bfloat16 products."""
    errors = dict.fromkeys(names)
    for label in names:
        name, _, dtype = label.partition(":")
        try:
            CASES[name](getattr(torch, dtype or "float32"), torch.device("cpu"))
        except MismatchError as error:
            errors[label] = str(error)
    return errors


if __name__ == "__main__":
    mode, *labels = sys.argv[1:]
    print(json.dumps(interpret_cases(labels) if mode == "interpret" else compile_cases(int(mode), labels)))
