import pytest
import torch
from kernel_cases import CASES, MODEL_CASES, SMALL_CASES
from tiny import DEVICE

from swift.kernels.attention import AttentionShape
from swift.kernels.attention_ops import KernelAttention
from swift.model.attention import TreeAttention
from swift.model.capabilities import create_attention_inputs
from swift.model.fast_paths import check_close, import_kernels
from swift.rl_core.requests import SamplingParams
from swift.rl_core.tree import PrefixTree

LABELS = [(name, torch.bfloat16) for name in [*MODEL_CASES, "lora_merge"]]
LABELS += [(name, dtype) for name in SMALL_CASES for dtype in (torch.float16, torch.float32)]


@pytest.mark.parametrize(("name", "dtype"), LABELS, ids=str)
def test_a_kernel_matches_its_baseline(name, dtype):
    CASES[name](dtype, DEVICE)


def test_tree_attention_on_a_whole_pass():
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(1000, (length,), generator=generator).tolist() for length in (3000, 1500, 70)]
    lengths = torch.randint(1, 900, (len(prompts), 8), generator=generator).tolist()
    tree = PrefixTree.build([p + [i] * n for p, own in zip(prompts, lengths, strict=True) for i, n in enumerate(own)])
    shape = AttentionShape(28, 4, 128, 128, 128**-0.5)
    states, terms = create_attention_inputs(shape, len(tree.token_ids), torch.bfloat16, torch.Generator(DEVICE))

    def compute_results(attend, dtype):
        inputs = [tensor.to(dtype).detach().requires_grad_() for tensor in states]
        output = attend(*inputs, terms)
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    kernels = KernelAttention(import_kernels("tree_attention").TritonTreeAttention(tree, DEVICE))
    expected = compute_results(TreeAttention(tree, DEVICE), torch.float32)
    check_close(compute_results(kernels, torch.bfloat16), expected, torch.bfloat16)


def test_sampled_tokens_follow_the_distribution_and_nan_is_reported():
    kernels, row_count = import_kernels("sampling"), 4096
    probs = torch.zeros(5000, device=DEVICE)
    probs[[1, 2047, 2048, 4999]] = torch.tensor([0.4, 0.1, 0.3, 0.2], device=DEVICE)
    logits = probs.log().clamp(min=-1e4).repeat(row_count + 1, 1)
    logits[-1] = torch.nan
    uniforms = torch.linspace(1e-9, 1, row_count + 1, device=DEVICE)
    parameters = kernels.pack_parameters([SamplingParams()] * len(logits)).to(DEVICE)
    tokens, logprobs = kernels.sample_tokens(logits, uniforms, parameters, logits > 0, 5000, 1.0, None)
    torch.testing.assert_close(tokens[:-1].bincount(minlength=5000) / row_count, probs, atol=1e-3, rtol=0)
    torch.testing.assert_close(logprobs[:-1], probs[tokens[:-1]].log(), atol=1e-5, rtol=0)
    assert logprobs[-1].isnan() and 0 <= tokens[-1] < 5000
