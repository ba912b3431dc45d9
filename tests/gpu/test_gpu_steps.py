"""Whole steps on the default path, against `--fast_kernels false`."""

import families
import pytest
import tiny
import torch
from gpu_path import assert_same_steps, run_steps

from swift import get_template
from swift.model.fast_paths import CANDIDATES_BY_DEVICE
from swift.rlhf_trainers.utils import collate

ALL_PATHS = CANDIDATES_BY_DEVICE["cuda"]
EXPERT_FAMILIES = ("qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_next")
TREE_FAMILIES = [name for name in families.TEXT if name not in (*families.VISION, "granitemoehybrid")]


@pytest.mark.parametrize("family", TREE_FAMILIES)
def test_grpo_in_float32(make_trainer, family):
    paths = [name for name in ALL_PATHS if name != "compiled_decoding" or family not in EXPERT_FAMILIES]
    assert_same_steps(make_trainer, "grpo", family, paths)


@pytest.mark.parametrize(("objective", "lora"), [("gkd", True), ("gkd", False), ("grpo", False)])
def test_distillation_and_a_trainable_head(make_trainer, objective, lora):
    paths = [name for name in ALL_PATHS if lora or name != "lora_merge"]
    assert_same_steps(make_trainer, objective, "llama", paths, lora=lora)


def test_filters_and_no_checkpointing(make_trainer):
    flags = {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3, "log_entropy": True}
    assert_same_steps(make_trainer, "grpo", "llama", ALL_PATHS, gradient_checkpointing=False, **flags)


def test_padded_rows(make_trainer):
    assert_same_steps(make_trainer, "grpo", "granitemoehybrid", ["compiled_head"])


def test_images(make_trainer):
    parts = {"template": get_template(tiny.processor("qwen2_5_vl"))}

    def make_seeing_trainer(model, **options):
        return make_trainer(model, rows=tiny.pictured_rows(), **options | {"parts": options["parts"] | parts})

    assert_same_steps(make_seeing_trainer, "grpo", "qwen2_5_vl", ALL_PATHS)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("qwen2", torch.bfloat16),
        ("qwen3_moe", torch.bfloat16),
        ("qwen3_5_text", torch.bfloat16),
        ("llama", torch.float16),
    ],
    ids=str,
)
def test_16_bit_sampling_follows_the_trained_weights(make_trainer, family, dtype):
    options = {"model_options": {"initializer_range": 0.05}, "max_steps": 4, "learning_rate": 1e-2}
    trainer, _, _ = run_steps(make_trainer, "grpo", family, dtype=dtype, **options)
    is_hopper = torch.cuda.get_device_capability()[0] in (9, 10)
    paths = [name for name in ALL_PATHS if name != "compiled_decoding" or family not in EXPERT_FAMILIES or is_hopper]
    assert [name for name in paths if name not in trainer.policy.traits.fast_paths] == []
    lines = trainer.state.log_history
    assert all(line["sampler_gap/mean"] < 0.02 and 0 < line["grad_norm"] < 1e3 for line in lines)


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_offline_steps(make_offline, kind):
    def run(**flags):
        gradients = tiny.Gradients()
        trainer = make_offline(kind, tiny.model(lora=True), parts={"callbacks": [gradients]}, **flags)
        line = trainer.train()["log_history"][0]
        return trainer, gradients.found, {name: line[name] for name in ("loss", "token_acc") if name in line}

    (_, expected, expected_metrics), (trainer, actual, metrics) = run(fast_kernels=False), run()
    assert all(name in trainer.policy.traits.fast_paths for name in ("compiled_layers", "compiled_head"))
    tiny.assert_same_gradients(actual, expected, share=1e-3)
    tiny.assert_same(metrics, expected_metrics)


@pytest.mark.parametrize("checkpointing", [True, False])
def test_a_pass_takes_no_more_memory_than_its_estimate(make_trainer, checkpointing):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "initializer_range": 0.02}
    model = tiny.model(lora=True, **sizes).to(torch.bfloat16)
    trainer = make_trainer(model, gradient_checkpointing=checkpointing, fast_kernels=False)
    generator = torch.Generator().manual_seed(0)
    samples = [
        tiny.GRPOSample([], prompt_token_ids=[0], response_token_ids=tiny.random_ids(500, generator)) for _ in range(32)
    ]
    inputs = collate(samples, None, tiny.DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer.policy(**inputs).values.sum().backward()
    token_bytes = (torch.cuda.max_memory_allocated() - before) / len(inputs["tree"].token_ids)
    assert trainer.passes.token_bytes / 4 < token_bytes < trainer.passes.token_bytes
