"""GRPO's variants in the trainer, where passes, rollouts and checkpoints come in."""

from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from bitsandbytes.functional import dequantize_4bit
from peft import PeftModel
from tiny import UNEVEN, Gradients, assert_same, assert_same_gradients, chosen, dense_logps, gradients
from transformers import BitsAndBytesConfig

from swift import RLHFArguments, get_template, rlhf_main
from swift.model.loading import load_model
from swift.model.origin import Origin
from swift.pipelines.assembly import build_trainer
from swift.rl_core.policy_losses import LOSS_TYPES


def second_step(make_trainer, **settings):
    """Its samples are those of the first, so the ratio is not 1."""
    recorder, model = Gradients(), tiny.model(lora=True, **UNEVEN)
    # A large epsilon keeps Adam from blowing rounding up into different weights.
    settings |= {"num_iterations": 2, "max_steps": 2, "logging_steps": 1, "learning_rate": 0.05, "adam_epsilon": 0.01}
    trainer = make_trainer(model, parts={"callbacks": [recorder]}, gradient_checkpointing=False, **settings)
    return trainer.train()["log_history"][1], recorder.found


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": name} for name in LOSS_TYPES),
        {"loss_type": "bnpo", "off_policy_sequence_mask_delta": 0.01, "overlong_filter": True},
        {"top_entropy_quantile": 0.3, "advantage_estimator": "reinforce_plus_plus"},
    ],
    ids=str,
)
def test_the_layout_changes_nothing(make_trainer, settings):
    expected_line, expected = second_step(make_trainer, **settings)
    for batch_size, more in [(2, {"share_prefixes": False}), (1, {"max_tokens_per_pass": 1})]:
        layout = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 8 // batch_size}
        line, actual = second_step(make_trainer, **settings, **layout, **more)
        assert_same_gradients(actual, expected)
        names = [name for name in line if name.startswith(("loss", "kl", "clip", "entropy", "masked"))]
        assert_same([line[name] for name in names], [expected_line[name] for name in names])


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_skipping_constant_groups_changes_nothing(make_trainer, loss_type):
    def first_group_only(prompt_id, completion_ids, **kwargs):
        return [ids[0] * (group == prompt_id[0]) for group, ids in zip(prompt_id, completion_ids, strict=True)]

    settings = {"loss_type": loss_type, "rewards": first_group_only, "log_entropy": True}
    (line, skipping), (full_line, running_all) = (second_step(make_trainer, beta=b, **settings) for b in (0, 1e-12))
    assert_same_gradients(skipping, running_all)
    assert_same([line["loss"], line["entropy/mean"]], [full_line["loss"], full_line["entropy/mean"]])


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_a_step_that_is_all_filtered_is_finite(make_trainer, loss_type):
    trainer = make_trainer(tiny.model(), loss_type=loss_type, overlong_filter=True, max_completion_length=1)
    line = trainer.train()["log_history"][0]
    assert (line["masked_ratio"], line["grad_norm"]) == (1, 0) and "seconds/survey" not in line
    assert all(value == value for value in line.values())


def test_the_entropy_is_the_models(make_trainer):
    trainer = make_trainer(tiny.model(**UNEVEN), log_entropy=True, log_completions=True)
    samples = trainer.roll_out(outlives_step=False)
    logps = [dense_logps(trainer.model, s.prompt_token_ids, s.response_token_ids) for s in samples]
    expected = [-(one.exp() * one).sum(-1).mean().item() for one in logps]
    trainer.backward(samples)
    assert_same(trainer.completions.take_line()["entropy"], expected)
    assert_same(trainer.metrics.flush()["entropy/max"], max(expected))


@pytest.mark.parametrize(
    ("varied", "kept", "rollouts"),
    [({0, 2}, [0, 2], 1), ({2, 8}, [2, 8], 3), ({6, 8, 10}, [6, 8], 3), ({8}, [0, 2], 3)],
)
def test_dynamic_sampling(make_trainer, varied, kept, rollouts):
    def reward(solution, **kwargs):
        return [index * (int(gold) in varied) for index, gold in enumerate(solution)]

    trainer = make_trainer(
        tiny.model(), rewards=reward, dynamic_sample=True, max_resample_times=2, dataset_shuffle=False
    )
    samples = trainer.roll_out(outlives_step=False)
    assert [int(sample.extra["solution"]) for sample in samples] == [gold for gold in kept for _ in range(4)]
    assert trainer.metrics.flush()["dynamic_sample/rollouts"] == rollouts


@pytest.mark.parametrize("phi", [False, True])
def test_chord_mixes_the_two_gradients(make_trainer, template, phi):
    def gradient(**settings):
        trainer = make_trainer(tiny.model(lora=True), dataset_shuffle=False, **settings)
        trainer.accumulate_gradients()
        return gradients(trainer.model)

    model, rows = tiny.model(lora=True), tiny.rows()[5:8]
    pairs = [(template.encode_prompt(row), template.encode_reply(row)) for row in rows]
    logps = torch.cat([chosen(dense_logps(model, prompt, reply, temperature=1), reply) for prompt, reply in pairs])
    probs = logps.detach().exp()
    (-logps * (probs * (1 - probs) if phi else 1)).mean().backward()
    supervised, policy = gradients(model), gradient()
    chord = {"chord_mu_peak": 0.25, "chord_sft_per_device_train_batch_size": 3, "chord_enable_phi_function": phi}
    mixed = gradient(parts={"chord_sft_dataset": rows}, **chord)
    assert_same_gradients(mixed, {name: 0.75 * policy[name] + 0.25 * supervised[name] for name in policy})


@pytest.mark.parametrize(("steps", "moved"), [(1, 0), (2, 0.6)])
def test_the_reference_moves_toward_the_policy(make_trainer, steps, moved):
    trainer = make_trainer(
        tiny.model(), sync_ref_model=True, ref_model_sync_steps=2, learning_rate=0.01, max_steps=steps
    )
    trainer.train()
    start, reached = tiny.model().state_dict(), trainer.model.state_dict()
    expected = {name: (1 - moved) * start[name] + moved * reached[name] for name in start}
    assert_same(trainer.reference.policy.model.state_dict(), expected, 1e-6)


def test_a_first_kl_that_is_not_zero_is_explained(make_trainer, log):
    make_trainer(tiny.model()).train()
    assert "before any update" not in log.text
    make_trainer(tiny.model(lora=True), parts={"ref_model": tiny.model()}, sync_ref_model=True).train()
    assert "before any update" in log.text and "--sync_ref_model has no effect" in log.text


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_stop_words_end_a_completion_and_stay_in_it(make_trainer, share_prefixes):
    free = make_trainer(tiny.model(), max_completion_length=40, top_k=3).draw()
    word = next(
        text[i : i + 2]
        for s in free
        for text in [s.messages[-1]["content"]]
        for i in range(3, 30)
        if text[i : i + 2].isascii()
    )
    stopped = make_trainer(
        tiny.model(), max_completion_length=40, top_k=3, stop_words=[word], share_prefixes=share_prefixes
    ).draw()
    for whole, cut in zip(free, stopped, strict=True):
        before, found, _ = whole.messages[-1]["content"].partition(word)
        assert cut.messages[-1]["content"] == before + found
        assert cut.finish_reason == ("stop" if found else whole.finish_reason)


def test_both_samplers_penalise_repeats_alike(make_trainer):
    def draw(**settings):
        return [s.response_token_ids for s in make_trainer(tiny.model(), max_completion_length=40, **settings).draw()]

    penalised = draw(repetition_penalty=3)
    assert penalised == draw(repetition_penalty=3, share_prefixes=False)
    assert sum(len(set(ids)) / len(ids) for ids in penalised) > sum(len(set(ids)) / len(ids) for ids in draw())


def test_the_response_prefix_is_shown_to_rewards_and_never_trained(make_trainer):
    template = get_template(tiny.tokenizer(), response_prefix="So:\\n")
    sample = make_trainer(tiny.model(), parts={"template": template}).draw()[0]
    assert template.decode(sample.prompt_token_ids).endswith("assistant\nSo:\n")
    assert sample.messages[-1]["content"] == "So:\n" + template.decode(sample.response_token_ids)
    whole = make_trainer(tiny.model(), tiny.model(seed=1), parts={"template": template}).draw(with_reply=True)[0]
    assert "So:" not in template.decode(whole.encoded["input_ids"])


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"use_rslora": True, "target_regex": r".*\.0\..*(q|v)_proj"},
        {"quant_method": "bnb", "quant_bits": 4, "bnb_4bit_quant_type": "fp4"},
        {"quant_method": "bnb", "quant_bits": 4, "torch_dtype": "bfloat16"},
        {"quant_method": "bnb", "quant_bits": 8},
    ],
    ids=str,
)
def test_other_adapters_and_quantised_bases_train(flags, tmp_path, settings):
    model = tiny.save(tmp_path / "wide", hidden_size=64, intermediate_size=128, initializer_range=0.05)
    rlhf_main(RLHFArguments(**flags(max_steps=1)))  # imports the plugin
    trainer = build_trainer(RLHFArguments(**flags(model=model, max_steps=3, **settings)))
    result = trainer.train()
    kinds = {type(module).__name__ for module in trainer.model.modules()}
    assert bool(kinds & {"Linear4bit", "Linear8bitLt"}) == ("quant_bits" in settings)
    assert all(line["grad_norm"] > 0 and line["sampler_gap/mean"] < 0.03 for line in result["log_history"])
    assert result["log_history"][-1]["kl"] > 1e-4
    base = type(trainer.model.get_base_model()).from_pretrained(model)
    config = PeftModel.from_pretrained(base, result["last_model_checkpoint"]).peft_config["default"]
    assert (config.use_dora, config.use_rslora) == ("use_dora" in settings, "use_rslora" in settings)
    assert "target_regex" not in settings or config.target_modules == settings["target_regex"]


def test_gradients_pass_through_four_bit_layers(make_trainer, tmp_path):
    folder = tiny.save(tmp_path / "wide", hidden_size=64, intermediate_size=128, initializer_range=0.05)
    quantised = load_model(
        Origin(folder), "float32", tiny.DEVICE, quantization=partial(BitsAndBytesConfig, load_in_4bit=True)
    )
    models = [quantised, load_model(Origin(folder), "float32", tiny.DEVICE)]
    for name, layer in quantised.named_modules():
        if hasattr(layer, "quant_state"):
            models[1].get_submodule(name).weight.data = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    for model in models:
        torch.manual_seed(0)
        make_trainer(tiny.with_lora(model), tiny.model(seed=1), lmbda=0).accumulate_gradients()
    assert_same_gradients(*map(gradients, models))


def test_a_dry_run_says_what_would_happen_and_does_nothing(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "swift.pipelines.models.load_model", lambda *args, **options: pytest.fail("weights were loaded")
    )
    rows = [{"query": "Hi \x1b[2J", "solution": r"\boxed{1}"}, *tiny.rows(), {"query": "x" * 99}, {"nothing": 1}]
    given = flags(
        dataset=tiny.write_jsonl(tmp_path / "a.jsonl", rows), reward_funcs=["accuracy", "format"], max_steps=-1
    )
    given |= {"max_length": 60, "truncation_strategy": "delete", "loss_type": "cispo", "stop_words": "END"}
    assert rlhf_main(RLHFArguments(**given, dry_run=True))["max_steps"] == 21
    report = capsys.readouterr().out
    for text in [
        "<|im_start|>user\nHi \\x1b[2J<|im_end|>\n<|im_start|>assistant\n",
        "'<|endoftext|>' (0), '<|im_end|>' (2), 'END'",
        "13 usable, 1 overlong.\nPrompt tokens: least 26, median 40, 90% 48, 99% 49, most 49. The limit is 60.",
        "2 prompts x 4 = 8 completions",
        "21 steps, 3 epochs",
        "MathAccuracy: 1\nFormat: 0",
        "The cap is 5",
    ]:
        assert text in report
    assert not Path(given["output_dir"]).exists()
