"""The GPU's compiled layers and head on a CPU, with the baseline in the place of the Triton tree attention."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
import tiny
import torch

from swift.kernels import onednn
from swift.model import compilation, fast_paths
from swift.model.attention import TreeAttention

COMPILED_PATHS = ("tree_attention", "compiled_layers", "compiled_head", "compiled_decoding")
compile_with_inductor = compilation._compile


class BaselineTreeKernels:
    def __init__(self, tree, device):
        self._attend = TreeAttention(tree, device)

    def forward(self, query, key, value, terms):
        output = self._attend(*(states.transpose(0, 1)[None] for states in (query, key, value)), terms)[0]
        return output.contiguous(), query.new_zeros(query.shape[1::-1], dtype=torch.float32)

    def backward(self, output_grad, query, key, value, output, lse, terms):
        def compute_gradients():
            inputs = [x.detach().requires_grad_() for x in (query, key, value, terms.sinks) if x is not None]
            result, _ = self.forward(*inputs[:3], terms._replace(sinks=inputs[3] if inputs[3:] else None))
            return [gradient.contiguous() for gradient in torch.autograd.grad(result, inputs, output_grad)]

        with ThreadPoolExecutor(1) as thread:  # an operator's own thread runs below autograd
            return thread.submit(compute_gradients).result()


@cache
def compile_without_inductor(function, **inductor_options):
    return torch.compile(function, fullgraph=True, dynamic=False, backend="aot_eager")


@contextmanager
def use_compiled_paths(generates_code=False):
    """Without `generates_code`, forward and backward are traced, and their graphs run on PyTorch's operators."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fast_paths.CANDIDATES_BY_DEVICE, "cpu", COMPILED_PATHS)
        patch.setitem(
            sys.modules, "swift.kernels.tree_attention", SimpleNamespace(TritonTreeAttention=BaselineTreeKernels)
        )
        patch.setattr(onednn, "_can_prepack", lambda weight: False)
        # torch.compiler.set_stance would also drop `fullgraph`, and so hide what cannot be traced.
        patch.setattr(compilation, "_compile", compile_with_inductor if generates_code else compile_without_inductor)
        yield


def run_steps(make_trainer, objective, family, lora=True, dtype=torch.float32, model_options=(), **flags):
    """Run two steps that leave the weights as they are. Return the trainer, its completions and its last gradients."""
    completions, gradients = [], tiny.Gradients()
    model = tiny.model(family, lora=lora, **tiny.UNEVEN | dict(model_options)).to(dtype)
    if objective == "gkd":  # with a wider head, whose spare ids both sides must mask
        flags |= {"teacher": tiny.model(seed=1, vocab_size=tiny.VOCAB_SIZE + 13).to(dtype), "lmbda": 1}
    settings = {"per_device_train_batch_size": 16, "max_completion_length": 40, "max_steps": 2, "learning_rate": 0}
    trainer = make_trainer(model, parts={"callbacks": [gradients]}, **settings | {"logging_steps": 1} | flags)
    backward = trainer.backward

    def record_completions(samples):
        completions.extend(sample.completion_ids for sample in samples)
        backward(samples)

    trainer.backward = record_completions
    trainer.train()
    return trainer, completions, gradients.found


def assert_same_steps(make_trainer, objective, family, expected_paths, **options):
    """The default flags give the baseline's tokens and gradients, on all of `expected_paths`."""
    baseline, expected_completions, expected = run_steps(make_trainer, objective, family, fast_kernels=False, **options)
    trainer, completions, actual = run_steps(make_trainer, objective, family, **options)
    assert not str(baseline.policy.traits.fast_paths)
    assert [name for name in expected_paths if name not in trainer.policy.traits.fast_paths] == []
    assert completions == expected_completions
    tiny.assert_same_gradients(actual, expected, share=1e-3)
    return trainer
