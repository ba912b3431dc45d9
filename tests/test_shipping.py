"""Evaluation, `swift infer`, `swift export` and the trackers."""

import io
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import turns
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from tiny import assert_same
from transformers import AutoModelForCausalLM, AutoTokenizer

from swift import (
    ExportArguments,
    InferArguments,
    RLHFArguments,
    SftArguments,
    export_main,
    get_model_processor,
    get_template,
    infer_main,
    rlhf_main,
    sft_main,
)
from swift.cli.main import main
from swift.pipelines.assembly import build_trainer
from swift.pipelines.chat import ReplyPrinter
from swift.rewards import orms
from swift.rl_core.evaluation import length_correlation, mean_estimate, pass_at_k, pass_rates, rate_estimate
from swift.utils import UserError
from swift.utils.logger import printable

SYSTEM = "Mind \\nabla.\nBe brief."


@settings(derandomize=True, max_examples=40)
@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_subsets_that_pass(passed, k):
    subsets = list(itertools.combinations(passed, k := min(k, len(passed))))
    assert pass_at_k(len(passed), sum(passed), k) == pytest.approx(np.mean(list(map(any, subsets))))


def test_unscored_completions_count_for_nothing():
    rewards, groups = np.array([1, np.nan, 0, 0.5, 2, 0.0]), [[0, 1, 2], [3, 4, 5]]
    assert pass_rates(rewards, groups, 1, [1, 3]) == {1: [0.5, pytest.approx(1 / 3)], 3: [1]}
    assert length_correlation(rewards, np.array([11, 0, 10, 100.5, 102, 100]), groups) == pytest.approx(1)
    assert length_correlation(rewards, np.ones(6), groups) is None


@pytest.mark.parametrize("prompts", [6, 60])
def test_the_intervals_cover_the_truth(prompts):
    rng = np.random.default_rng(0)
    means = [mean_estimate(rng.normal(3, 2, prompts)) for _ in range(2000)]
    assert np.mean([low < 3 < high for _, low, high in means]) == pytest.approx(0.95, abs=0.015)
    rates = [rate_estimate(rng.random(prompts) < 0.3) for _ in range(2000)]
    assert 0.93 < np.mean([low < 0.3 < high for _, low, high in rates]) < 0.995


@pytest.fixture
def even(monkeypatch):
    monkeypatch.setitem(orms, "even", lambda completion_ids, **kwargs: [1 - ids[0] % 2 for ids in completion_ids])


def test_evaluation_has_its_own_sampling_and_leaves_training_alone(flags, files, even):
    def run(**more):
        return rlhf_main(RLHFArguments(**flags(reward_funcs="even", max_steps=3, **more)))["log_history"]

    evaluated = {"val_dataset": files["dataset"], "eval_steps": 1}
    plain, greedy, hot = (
        run(),
        run(**evaluated, eval_temperature=0),
        run(**evaluated, eval_temperature=2, num_generations_eval=6),
    )
    for lines in (greedy, hot):
        assert [line["grad_norm"] for line in lines[::2]] == [line["grad_norm"] for line in plain]
    assert [name for name in greedy[1] if "pass@" in name] == ["eval_pass@1"]
    rates = [hot[1][f"eval_pass@{k}"] for k in (1, 2, 4, 6)]
    assert rates == sorted(set(rates)) and rates[0] == pytest.approx(hot[1]["eval_reward"])
    assert hot[1]["eval_entropy/sampled"] > hot[0]["entropy/sampled"] > greedy[1]["eval_entropy/sampled"]


def test_the_best_checkpoint_is_kept_though_none_was_due(flags, files, monkeypatch):
    def by_step(completions, trainer_state, **kwargs):
        return [[0, 1, 3, 2, 2][trainer_state.global_step] + n % 2 for n in range(len(completions))]

    monkeypatch.setitem(orms, "by_step", by_step)
    result = rlhf_main(
        RLHFArguments(**flags(reward_funcs="by_step", max_steps=4, val_dataset=files["dataset"], eval_steps=1))
    )
    best = Path(result["best_model_checkpoint"])
    assert (best.name, result["best_metric"]) == ("checkpoint-2", 3.5)
    assert sorted(path.name for path in best.parent.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]


@pytest.fixture(scope="module")
def checkpoint(files, tmp_path_factory):
    """Of a base model that has no chat template, named by a relative path, with a system text from a file."""
    folder = tmp_path_factory.mktemp("warm")
    tiny.model().save_pretrained(folder / "base")
    tiny.tokenizer(chat=False).save_pretrained(folder / "base")
    (folder / "system.txt").write_text(SYSTEM)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        flags = {"model": "base", "template": "chatml", "system": "system.txt", "learning_rate": 0.02, "max_steps": 2}
        return sft_main(SftArguments(dataset=files["dataset"], report_to="none", **flags))["last_model_checkpoint"]


def adapted(checkpoint):
    base = AutoModelForCausalLM.from_pretrained(Path(checkpoint).parents[3] / "base")
    return PeftModel.from_pretrained(base, checkpoint).eval()


def greedy_reply(model, messages):
    tokenizer = tiny.tokenizer()
    inputs = tokenizer.apply_chat_template(
        [{"role": "system", "content": SYSTEM}, *messages], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=8, eos_token_id=[0, 2])[0, inputs["input_ids"].shape[1] :].tolist()
    return tokenizer.decode([token for token in ids if token not in (0, 2)])


@pytest.fixture
def infer(checkpoint, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = {"adapters": checkpoint, "val_dataset": files["dataset"], "max_new_tokens": 8, "use_cpu": True}
    return lambda **flags: infer_main(InferArguments(**usual | flags))


def test_the_checkpoint_is_enough(infer, checkpoint, tmp_path):
    records, model = infer(), adapted(checkpoint)
    assert [one["response"] for one in records] == [greedy_reply(model, row["messages"][:1]) for row in tiny.rows()]
    assert [one["labels"] for one in records] == [row["messages"][1]["content"] for row in tiny.rows()]
    (file,) = tmp_path.glob("result/base/*.jsonl")
    assert tiny.read_jsonl(file) == records == infer(adapters=None, model=checkpoint, write_batch_size=5)
    assert records != infer(system="Another.")


def test_rewards_pass_rates_and_their_intervals(infer, even, capsys):
    records = infer(reward_funcs=["even", "format"], reward_weights=[2, 1], num_generations=4, write_batch_size=20)
    passed = np.array([one["rewards"]["<lambda>"] for one in records]).reshape(12, 4)
    assert [one["reward"] for one in records] == (2 * passed).ravel().tolist() and 0 < passed.mean() < 1
    assert records.metrics["reward"] == pytest.approx(mean_estimate(2 * passed.mean(1)))
    assert records.metrics["pass@4"] == pytest.approx(rate_estimate(passed.any(1)))
    _, low, high = records.metrics["pass@1"]
    assert f"{passed.mean():.3f}  {low:.3f} to {high:.3f}" in capsys.readouterr().out


def test_the_models_generation_config_is_the_default(infer, tmp_path, log):
    folder = Path(tiny.save(tmp_path / "model"))
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "top_k": 20}')
    infer(adapters=None, model=folder, top_p=0.5, val_dataset_sample=2)
    assert "Sampling with temperature 0.6, repetition_penalty 1, min_p 0, top_p 0.5, top_k 20." in log.messages


def test_several_turns_and_images(infer, tmp_path):
    records = infer(external_plugins=turns.__file__, multi_turn_scheduler="insist", max_turns=2)
    assert [message["role"] for message in records[0]["messages"]].count("assistant") == 2
    model, rows = tiny.save(tmp_path / "seeing", family="idefics3"), tiny.write_pictured(tmp_path / "rows.jsonl")
    answers = [one["response"] for one in infer(adapters=None, model=model, val_dataset=rows)]
    assert len(answers) == 6 and answers[1] != answers[2]


@pytest.mark.parametrize("stream", [True, False])
def test_a_chat(infer, checkpoint, stream, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n\nTwo\nclear\nmulti-line\nThree\nlines#\nexit#\nNever\n"))
    records, model = infer(val_dataset=None, stream=stream), adapted(checkpoint)
    assert [[m["content"] for m in one["messages"][::2]] for one in records] == [
        ["One"],
        ["One", "Two"],
        ["Three\nlines"],
    ]
    assert [one["response"] for one in records] == [greedy_reply(model, one["messages"][:-1]) for one in records]
    assert capsys.readouterr().out == "".join(f"{printable(one['response'])}\n" for one in records)


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"], ids=["tree", "rows"])
def test_a_reply_is_shown_token_by_token(infer, family, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(ReplyPrinter, "show", lambda self, ids: shown.append(len(ids)))
    (record,) = infer(
        adapters=None, model=tiny.save(tmp_path / "model", family=family), stream=True, val_dataset_sample=1
    )
    assert shown == list(range(1, record["num_tokens"] + 1)) and len(shown) > 1


def test_a_streamed_reply_stays_text(template, capsys):
    text = "é\x1b[2J</script>\x9b\r中"
    ids, printer = template.tokenize(text), ReplyPrinter(template, [5], {2})
    for count in range(1, len(ids) + 1):
        printer.show(ids[:count])
    assert capsys.readouterr().out == r"é\x1b[2J</script>\x9b\r中"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"adapters": None}, "Give a checkpoint"),
        ({"adapters": "."}, "not a LoRA folder"),
        ({"val_dataset": None, "reward_funcs": "format"}, "needs rows"),
        ({"num_generations": 2, "temperature": 0}, "one completion only"),
        ({"reward_funcs": "acuracy"}, "Did you mean accuracy"),
        ({"val_dataset": "rows.jsonl", "result_path": "rows.jsonl"}, "not one of --val_dataset"),
        ({"val_dataset": "rows.jsonl", "reward_funcs": "accuracy"}, "needs the column solution"),
        ({"result_path": "rows.jsonl/a.jsonl"}, "Cannot write"),
        ({"num_beams": 4}, "no beam search"),
    ],
)
def test_bad_input_fails_before_weights_load(infer, given, message, tmp_path, monkeypatch):
    monkeypatch.setattr("swift.pipelines.models.load_model", lambda *args, **options: pytest.fail("weights loaded"))
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{"query": "Hi"}])
    with pytest.raises(UserError, match=message):
        infer(**given)


def test_a_checkpoint_cannot_ask_for_code_to_be_run(files, tmp_path):
    tiny.model(lora=True).save_pretrained(tmp_path)
    saved = {"model": files["model"], "system": "Hi", "external_plugins": ["plugin.py"], "trust_remote_code": True}
    (tmp_path / "args.json").write_text(json.dumps(saved))
    args = InferArguments(adapters=tmp_path)
    assert (args.model, args.system, args.external_plugins, args.trust_remote_code) == (files["model"], "Hi", [], False)


@torch.no_grad()
def logprobs(model):
    return model(input_ids=torch.arange(3, 60)[None].to(model.device)).logits.float().log_softmax(-1).cpu()


def test_the_export_is_the_adapted_model(checkpoint, infer, tmp_path):
    folder = export_main(["--adapters", checkpoint, "--merge_lora", "true", "--max_shard_size", "40KB"])
    merged, model = AutoModelForCausalLM.from_pretrained(folder), adapted(checkpoint)
    assert folder == f"{checkpoint}-merged" and len(list(Path(folder).glob("*.safetensors"))) > 1
    assert_same(logprobs(merged), logprobs(model))
    with model.disable_adapter():
        assert (logprobs(merged) - logprobs(model)).abs().max() > 0.1
    assert merged.lm_head.weight is merged.model.embed_tokens.weight and merged.generation_config.eos_token_id == [0, 2]
    assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.tokenizer().chat_template
    assert infer(adapters=None, model=folder) == infer()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        *((family, {}) for family in ("gpt2", "qwen3_moe", "qwen3_vl")),
    ],
)
def test_exports_of_other_adapters_and_families(family, options, tmp_path):
    base, _ = get_model_processor(tiny.save(tmp_path / "base", family=family))
    model = tiny.with_lora(base, **options).eval()
    for name, weight in model.named_parameters():
        weight.data += 0.1 * ("modules_to_save" in name) * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged, _ = get_model_processor(export_main(ExportArguments(adapters=tmp_path / "adapter", merge_lora=True)))
    assert_same(logprobs(merged), logprobs(model), 1e-3)


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_on_quantised_weights_is_merged_into_those(files, tmp_path, dora):
    flags = {"model": files["model"], "dataset": files["dataset"], "output_dir": tmp_path, "quant_method": "bnb"}
    trainer = build_trainer(
        SftArguments(quant_bits=4, use_dora=dora, max_steps=1, learning_rate=0.02, report_to="none", **flags)
    )
    folder = export_main(ExportArguments(adapters=trainer.train()["last_model_checkpoint"], merge_lora=True))
    assert_same(logprobs(AutoModelForCausalLM.from_pretrained(folder)), logprobs(trainer.model), 1e-3)


def test_an_export_keeps_the_trained_template_and_stays_greedy(make_offline, tmp_path):
    model, tokenizer = get_model_processor(base := tiny.save(tmp_path / "base"))
    Path(base, "generation_config.json").write_text('{"temperature": 0.6}')
    tokenizer.chat_template = f"Mine. {tokenizer.chat_template}"
    trainer = make_offline(
        "sft", tiny.with_lora(model), parts={"template": get_template(tokenizer)}, save_strategy="steps"
    )
    merged, saved = get_model_processor(
        export_main(["--adapters", trainer.train()["last_model_checkpoint"], "--merge_lora"])
    )
    assert saved.chat_template.startswith("Mine.") and not merged.generation_config.do_sample


def test_an_export_replaces_only_an_export_and_only_when_told(checkpoint, tmp_path):
    def export(folder, **flags):
        return export_main(ExportArguments(adapters=checkpoint, merge_lora=True, output_dir=folder, **flags))

    export(target := tmp_path / "merged", max_shard_size="40KB")
    (target / "own.safetensors").write_text("Mine")
    with pytest.raises(UserError, match="--exist_ok true"):
        export(target)
    export(target, exist_ok=True)
    assert (target / "own.safetensors").read_text() == "Mine" and len(list(target.glob("model*"))) == 1
    assert not list(target.glob(".*"))
    for other in (checkpoint, Path(checkpoint).parents[3] / "base", tmp_path, target / "args.json"):
        with pytest.raises(UserError, match="so it stays"):
            export(other, exist_ok=True)


def test_the_report_command(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = [
        Path(rlhf_main(RLHFArguments(**flags(seed=seed, log_completions=True)))["last_model_checkpoint"])
        for seed in (1, 2)
    ]
    assert main(["report", *map(str, runs)]) == 0
    assert '"seed"' in (page := (tmp_path / "report.html").read_text()) or "--seed" in page
    assert main(["report", "nowhere"]) == 2 and "nowhere" in capsys.readouterr().err


def test_the_report_is_written_at_each_save(make_trainer):
    class Looking(tiny.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            seen.append(Path(args.output_dir, "report.html").exists())

    seen = []
    make_trainer(
        tiny.model(), parts={"callbacks": [Looking()]}, max_steps=3, save_steps=2, save_strategy="steps"
    ).train()
    assert seen == [False, False, True]


def test_tensorboard_and_wandb_offline(flags, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (tmp_path / "run.json").write_text(json.dumps(flags(report_to=["tensorboard", "wandb"], run_name="my-own-name")))
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-m", "swift.cli", "rlhf", "run.json"], cwd=tmp_path, env=os.environ | variables, check=True
    )
    (run,) = tmp_path.glob("out/v0-*")
    rewards = [line["reward"] for line in tiny.read_jsonl(run / "logging.jsonl")[:-1]]
    events = EventAccumulator(str(next(run.glob("runs/*")))).Reload().Scalars("train/reward")
    assert [event.value for event in events] == pytest.approx(rewards)
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(
        str(text).encode() in log.read_bytes() for text in ["my-own-name", "train/reward", "num_generations", *rewards]
    )


def test_a_tracker_that_is_not_installed_is_named(flags, monkeypatch):
    monkeypatch.setattr("transformers.integrations.integration_utils.is_wandb_available", lambda: False)
    monkeypatch.setattr("swift.pipelines.models.load_model", lambda *args, **options: pytest.fail("weights loaded"))
    with pytest.raises(UserError, match="pip install wandb"):
        rlhf_main(RLHFArguments(**flags(report_to="wandb")))
