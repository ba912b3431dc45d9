"""The GPU's compiled layers and head, traced on a CPU, and the start-up checks that select them."""

import gc
import pickle
import weakref
from copy import deepcopy

import families
import pytest
import tiny
import torch
from gpu_path import COMPILED_PATHS, BaselineTreeKernels, assert_same_steps, run_steps, use_compiled_paths
from torch._dynamo.utils import counters

from swift.model import compilation, fast_paths
from swift.model.loading import default_dtype, get_model_processor
from swift.model.memory import estimate_token_bytes
from swift.model.origin import Origin
from swift.rlhf_trainers.passes import fit_token_budget
from swift.rlhf_trainers.utils import collate

pytestmark = pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="tests/gpu runs the real kernels")
TEXT_FAMILIES = [family for family in families.TEXT if family not in families.VISION]
# Tracing takes seconds for each kind of layer, so CI takes one objective for each family, in turn.
FAMILY_CASES = [
    pytest.param(family, objective, marks=[pytest.mark.thorough] * ((index + offset) % 2))
    for index, family in enumerate(TEXT_FAMILIES)
    for offset, objective in enumerate(["grpo", "gkd"])
]


@pytest.fixture(autouse=True)
def compiled_paths():
    with use_compiled_paths():
        yield


@pytest.mark.parametrize(("family", "objective"), FAMILY_CASES)
def test_steps_give_the_baselines_tokens_and_gradients(make_trainer, family, objective):
    expected_paths = ["compiled_head"] if family == "granitemoehybrid" else COMPILED_PATHS
    assert_same_steps(make_trainer, objective, family, expected_paths, max_steps=1)


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        ("grpo", {"lora": False, "gradient_checkpointing": False, "log_entropy": True}),
        ("gkd", {"lora": False, "gradient_checkpointing_kwargs": {"use_reentrant": True}, "gkd_logits_topk": 5}),
    ],
)
def test_a_trainable_head_and_other_checkpointing(make_trainer, objective, options):
    assert_same_steps(make_trainer, objective, "llama", COMPILED_PATHS, max_steps=1, **options)


@pytest.mark.thorough
def test_generated_code(make_trainer, monkeypatch):
    with use_compiled_paths(generates_code=True):
        assert_same_steps(make_trainer, "grpo", "llama", COMPILED_PATHS)


def test_one_compilation_serves_every_layer_and_step(make_trainer):
    torch.compiler.reset()
    counters.clear()
    run_steps(
        make_trainer, "grpo", "llama", model_options={"num_hidden_layers": 4}, max_steps=3, max_tokens_per_pass=200
    )
    # The layer in the update, the reference and the sampler, and the head with and without a gradient.
    assert counters["stats"]["unique_graphs"] == 5


def test_a_wrong_kernel_steps_aside_with_one_line(make_trainer, monkeypatch, log):
    backward = BaselineTreeKernels.backward
    monkeypatch.setattr(BaselineTreeKernels, "backward", lambda *inputs: [1.1 * one for one in backward(*inputs)])
    trainer = assert_same_steps(make_trainer, "grpo", "llama", ["compiled_head", "compiled_decoding"])
    assert "tree_attention" not in trainer.policy.traits.fast_paths
    assert (
        log.text.count("runs without tree_attention. MismatchError") == log.text.count("without compiled_layers") == 1
    )


@pytest.mark.parametrize("fault", ["raises", "is_wrong"])
def test_a_faulty_compiler_steps_aside(make_trainer, monkeypatch, log, fault):
    def compile_badly(function, **options):
        def run(*arguments):
            if fault == "raises":
                raise OSError("no compiler")
            result = function(*arguments)
            return 2 * result if isinstance(result, torch.Tensor) else result._replace(values=2 * result.values)

        return run

    monkeypatch.setattr(compilation, "_compile", compile_badly)
    trainer = assert_same_steps(make_trainer, "grpo", "llama", ["tree_attention"])
    assert str(trainer.policy.traits.fast_paths) == "tree_attention"
    assert log.text.count("runs without") == 3


def test_kernels_that_cannot_be_imported_step_aside(make_trainer, monkeypatch, log):
    names = ("lora_merge", "paged_attention", "sampling", "cuda_graphs")
    monkeypatch.setitem(fast_paths.CANDIDATES_BY_DEVICE, "cpu", names)
    monkeypatch.setattr(fast_paths, "import_module", lambda name: __import__("not_installed"))
    assert not str(assert_same_steps(make_trainer, "grpo", "llama", []).policy.traits.fast_paths)
    assert [log.text.count(f"runs without {name}.") for name in names] == [1] * 4


def test_the_trained_model_can_be_copied_and_is_freed_without_a_collection(make_trainer):
    model = run_steps(make_trainer, "grpo", "llama", lora=False, max_steps=1, gradient_checkpointing=False)[0].model
    ids = torch.tensor([[3, 4, 5]])
    for clone in (deepcopy(model), pickle.loads(pickle.dumps(model))):
        tiny.assert_same(clone(ids).logits, model(ids).logits)
        clone.model.layers[0].mlp.up_proj.weight.data *= 2
        assert not torch.allclose(clone(ids).logits, model(ids).logits)
    gc.disable()
    try:
        reference = weakref.ref(clone.model.layers[0])
        del clone
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_the_memory_estimate_bounds_what_backward_keeps(make_trainer, family):
    model = tiny.model(family, lora=True, num_hidden_layers=2, intermediate_size=128)
    policy, kept = make_trainer(model, gradient_checkpointing=False, fast_kernels=False).policy, {}
    generator = torch.Generator().manual_seed(0)
    samples = [
        tiny.GRPOSample([], prompt_token_ids=[n], response_token_ids=tiny.random_ids(64, generator)) for n in range(8)
    ]

    def record_storage(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        hidden = policy.hidden_states(**collate(samples, None, "cpu"))
    estimate = estimate_token_bytes(model.get_base_model(), 4)
    assert estimate.training / 6 < sum(kept.values()) / len(hidden) < estimate.training
    assert estimate.inference < estimate.checkpointed < estimate.training


def test_the_token_budget_follows_memory():
    assert [fit_token_budget(16384, gib * 2**30, 2**20) for gib in (80, 10, 0)] == [16384, 6144, 512]


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)])
def test_bfloat16_is_the_default_only_where_it_runs_in_hardware(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    config = tiny.model().config
    config.dtype = torch.bfloat16
    assert default_dtype(config, torch.device("cuda", 1)) == expected


@pytest.mark.parametrize(("variable", "expected"), [("", False), ("NO", False), ("yes", True)])
def test_hub_kernels_load_only_when_asked_for(files, monkeypatch, variable, expected):
    requested, load = [], Origin.load

    def record_request(self, kind, **options):
        requested.extend([options.pop("use_kernels")] if "dtype" in options else [])
        return load(self, kind, **options)

    monkeypatch.setattr(Origin, "load", record_request)
    monkeypatch.setenv("USE_HUB_KERNELS", variable) if variable else monkeypatch.delenv(
        "USE_HUB_KERNELS", raising=False
    )
    get_model_processor(files["model"])
    assert requested == [expected]
