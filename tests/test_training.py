"""What an optimiser step computes."""

import math

import pytest
import tiny
import torch
from tiny import UNEVEN, Gradients, assert_same, assert_same_gradients

from swift.utils import UserError

both_trainers = pytest.mark.parametrize("is_gkd", [False, True], ids=["grpo", "gkd"])


def one_step(make_trainer, is_gkd, lora=True, **settings):
    recorder, teacher = Gradients(), tiny.model(seed=1) if is_gkd else None
    trainer = make_trainer(tiny.model(lora=lora, **UNEVEN), teacher, parts={"callbacks": [recorder]}, **settings)
    return trainer.train()["log_history"][0], recorder.found


@both_trainers
@pytest.mark.parametrize("lora", [True, False])
def test_the_gradient_does_not_depend_on_the_layout(make_trainer, is_gkd, lora):
    def run(batch_size, **settings):
        layout = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 8 // batch_size}
        layout |= {"gradient_checkpointing": False} | ({"lmbda": 1} if is_gkd else {})
        return one_step(make_trainer, is_gkd, lora, **layout, **settings)

    expected_line, expected = run(8)
    assert expected_line["completions/min_length"] < expected_line["completions/max_length"]
    for line, actual in [run(2), run(1), run(1, max_tokens_per_pass=1), run(2, share_prefixes=False)]:
        assert_same_gradients(actual, expected)
        assert_same(line["loss"], expected_line["loss"], 1e-5)
        assert line["sampler_gap/max"] < 1e-4


@pytest.mark.parametrize("kind", ["grpo", "gkd", "sft", "dpo"])
def test_gradient_checkpointing(make_trainer, make_offline, kind, monkeypatch):
    from transformers import modeling_utils

    def gradients(**flags):
        if kind in ("grpo", "gkd"):
            return one_step(make_trainer, kind == "gkd", **flags)[1]
        torch.manual_seed(0)
        model, seen = tiny.with_lora(tiny.model()), tiny.Gradients()
        make_offline(kind, model, parts={"callbacks": [seen]}, **flags).train()
        return seen.found

    calls = []

    def spy(function, *args, **options):
        calls.append(options)
        return torch.utils.checkpoint.checkpoint(function, *args, **options)

    monkeypatch.setattr(modeling_utils, "checkpoint", spy)
    expected = gradients(gradient_checkpointing=False)
    assert not calls
    for given in [None, {"preserve_rng_state": False}, {"use_reentrant": True}]:
        calls.clear()
        assert_same_gradients(gradients(gradient_checkpointing_kwargs=given), expected)
        assert calls and all(options == {"use_reentrant": False} | (given or {}) for options in calls)


@pytest.mark.parametrize(
    ("family", "dropout"), [("gpt2", "resid_pdrop"), ("llama", "attention_dropout"), ("opt", "dropout")]
)
def test_dropout_is_off(make_trainer, family, dropout):
    model = tiny.with_lora(tiny.model(family, **{dropout: 0.5}), lora_dropout=0.5).train()
    assert make_trainer(model).train()["log_history"][0]["sampler_gap/max"] < 1e-4


def test_the_sampler_follows_large_updates(make_trainer):
    trainer = make_trainer(tiny.model(lora=True), learning_rate=0.1, max_steps=3, logging_steps=1, top_k=5)
    assert all(line["sampler_gap/max"] < 1e-4 for line in trainer.train()["log_history"])


def test_samples_without_a_gradient_are_skipped_but_counted(make_trainer):
    def first_group_only(prompt_id, completion_ids, **kwargs):
        return [ids[0] * (group == prompt_id[0]) for group, ids in zip(prompt_id, completion_ids, strict=True)]

    skipping, running_all = (one_step(make_trainer, False, rewards=first_group_only, beta=b)[1] for b in (0, 1e-12))
    assert_same_gradients(skipping, running_all)


def test_constant_rewards_train_nothing_and_say_so(make_trainer, log):
    trainer = make_trainer(tiny.model(), rewards=lambda completions: [None, *[1] * 7], beta=0, max_steps=5)
    line = trainer.train()["log_history"][-1]
    assert (line["loss"], line["grad_norm"], line["reward"], line["frac_reward_zero_std"]) == (0, 0, 1, 1)
    assert "nothing to learn from" in log.text


@pytest.mark.parametrize(
    ("steps_per_generation", "accumulation", "iterations", "rollouts"),
    [(2, 2, 2, 2), (4, 1, 1, 1), (1, 2, 1, 8), (3, 2, 1, 3)],
)
def test_rollouts_are_spread_over_steps(make_trainer, steps_per_generation, accumulation, iterations, rollouts):
    sizes = []

    def reward(completion_ids, **kwargs):
        sizes.append(len(completion_ids))
        return [ids[0] for ids in completion_ids]

    layout = {"steps_per_generation": steps_per_generation, "gradient_accumulation_steps": accumulation}
    layout |= {"per_device_train_batch_size": 4, "num_iterations": iterations, "max_steps": 4, "logging_steps": 1}
    lines = make_trainer(tiny.model(), rewards=reward, learning_rate=0.02, **layout).train()["log_history"]
    assert sizes == [4 * steps_per_generation] * rollouts
    # The ratio leaves 1 only on samples that are older than the weights, and is always taken from their own policy.
    assert any(line["clip_ratio/region_mean"] > 0 for line in lines) == (rollouts < 4)
    assert all(line["sampler_gap/max"] < 1e-4 for line in lines)


def test_epochs_set_the_number_of_steps(make_trainer):
    drawn = []

    def reward(solution, **kwargs):
        drawn.extend(solution[::4])
        return list(range(len(solution)))

    result = make_trainer(tiny.model(), rewards=reward, max_steps=-1, num_train_epochs=2).train()
    assert (result["global_step"], result["log_history"][-1]["epoch"]) == (12, 2)
    assert sorted(drawn[:12]) == sorted(drawn[12:]) == sorted(row["solution"] for row in tiny.rows())
    assert drawn[:12] != drawn[12:]


@pytest.mark.parametrize(("lmbda", "sources"), [(0, {0}), (0.5, {0, 1}), (1, {1})])
def test_lmbda_mixes_student_samples_with_dataset_responses(make_trainer, lmbda, sources):
    lines = make_trainer(tiny.model(), tiny.model(seed=1), lmbda=lmbda, max_steps=4, logging_steps=1).train()[
        "log_history"
    ]
    assert {line["on_policy_ratio"] for line in lines} == sources
    assert all(("sampler_gap/mean" in line) == line["on_policy_ratio"] for line in lines)


def test_sampling_stops_at_the_end_of_turn_and_at_each_eos(make_trainer, template):
    model = tiny.model(initializer_range=0.01)
    model.generation_config.eos_token_id = [5]
    samples = make_trainer(model, per_device_train_batch_size=64, max_completion_length=200).draw()
    ends = {sample.response_token_ids[-1] for sample in samples if sample.finish_reason == "stop"}
    assert ends == {*template.tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]), 5}
    assert not any(ends & set(sample.response_token_ids[:-1]) for sample in samples)
    assert not any("<|im_end|>" in sample.messages[-1]["content"] for sample in samples)


def test_a_short_context_bounds_prompts_and_completions(make_trainer):
    rows = [{"query": "word " * 50}]
    trainer = make_trainer(tiny.model("gpt2", max_position_embeddings=80), rows=rows, max_completion_length=500)
    assert max(len(sample.encoded["input_ids"]) for sample in trainer.draw()) == 80
    assert trainer.train()["log_history"][0]["sampler_gap/max"] < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_add_up_in_low_precision(make_trainer, dtype):
    def share_changed(**settings):
        model = tiny.model().to(dtype)
        before = model.model.norm.weight.clone()  # ones, where a step of 2e-4 is below half of either type's spacing
        settings |= {"learning_rate": 2e-4, "lr_scheduler_type": "constant", "max_steps": 25, "lmbda": 0}
        make_trainer(model, tiny.model(seed=1).to(dtype), **settings).train()
        return (model.model.norm.weight != before).float().mean()

    assert share_changed() > 0.3
    if dtype == torch.bfloat16:
        assert share_changed(fp32_updates=False) == 0


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(make_trainer):
    model = tiny.model()
    model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(UserError, match="not finite in 10 steps"):
        make_trainer(model, max_steps=20).train()
    assert_same(model.state_dict(), tiny.model().state_dict(), 0)


def test_a_toy_reward_rises(make_trainer):
    settings = {
        "learning_rate": 0.02,
        "max_steps": 60,
        "logging_steps": 10,
        "beta": 0,
        "per_device_train_batch_size": 16,
    }
    lines = make_trainer(tiny.model(lora=True), **settings).train()["log_history"]
    assert lines[-1]["reward"] > lines[0]["reward"] + 0.1
