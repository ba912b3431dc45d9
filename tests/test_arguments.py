"""Flags, config files, help, and the lazy packages."""

import fnmatch
import json
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import swift
import swift.utils
from swift import GRPOConfig, RLHFArguments
from swift.arguments.idle import IDLE_RULES
from swift.arguments.pipeline_flags import NeedlessFlags
from swift.arguments.server import NeedlessServerFlags
from swift.arguments.shipping import NeedlessInferFlags
from swift.arguments.unsupported import UNSUPPORTED_FLAGS
from swift.cli.help import COMMANDS
from swift.cli.main import main
from swift.utils import UserError, get_logger, parse_args, parse_args_from_dict, patch_getattr

BASE = "--rlhf_type grpo --model m --dataset d --reward_funcs r --per_device_train_batch_size 8"
GKD = "--rlhf_type gkd --teacher_model t"


def parse(extra="", *words):
    return parse_args(RLHFArguments, [*f"{BASE} {extra}".split(), *words])[0]


def test_values_in_every_spelling():
    args = parse(
        "--lora-rank=4 --top_k -1 --seed 1 --seed 2 --log_completions --dataset_shuffle NO --reward_funcs a b "
        "--reward_weights 1 -1e-2 --max_new_tokens 9 --train_type full",
        *("--columns", '{"a": "b"}', "--system", "- a=b"),
    )
    assert (args.lora_rank, args.top_k, args.seed, args.log_completions, args.dataset_shuffle) == (
        4,
        -1,
        2,
        True,
        False,
    )
    assert (args.reward_funcs, args.reward_weights, args.max_completion_length) == (["a", "b"], [1, -0.01], 9)
    assert (args.columns, args.system, args.tuner_type) == ({"a": "b"}, "- a=b", "full")


def test_defaults_follow_the_type():
    grpo, gkd = parse(), parse(f"{GKD} --per_device_train_batch_size 3")
    assert (grpo.beta, grpo.gradient_accumulation_steps, grpo.truncation_strategy) == (0.04, 1, "left")
    assert (gkd.beta, gkd.gradient_accumulation_steps, gkd.truncation_strategy) == (0.5, 6, "delete")
    assert (parse("--generation_batch_size 32").steps_per_generation, grpo.output_dir) == (4, "output/m")


def test_unknown_words_are_left_over():
    assert parse_args(RLHFArguments, f"{BASE} --nope 1 2 --seed 3 --no=4".split())[1] == ["--nope", "1", "2", "--no=4"]


def test_from_a_mapping():
    config = parse_args_from_dict(GRPOConfig, {"per_device_train_batch_size": "8", "lora_rank": 1, "nope": 2})
    assert config == GRPOConfig(per_device_train_batch_size=8)
    assert parse_args_from_dict(RLHFArguments, json.loads(parse().to_json_string())) == parse()


def test_yaml_as_people_write_it(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"KEPT": "mine"})
    lines = [
        *("learning_rate: 1e-5", "save_strategy: no", "model_revision: 007", "max_length: null", "seed: 1"),
        *(
            "reward_weights: [0.5]",
            "gradient_checkpointing_kwargs:",
            "  use_reentrant: false",
            "ENV: {KEPT: 1, NEW: 2}",
        ),
    ]
    (tmp_path / "a.YML").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    args, leftover = parse_args(RLHFArguments, [str(tmp_path / "a.YML"), *BASE.split(), "--seed", "2"])
    assert (args.learning_rate, args.save_strategy, args.model_revision, args.max_length) == (1e-5, "no", "007", None)
    assert (args.reward_weights, args.gradient_checkpointing_kwargs) == ([0.5], {"use_reentrant": False})
    assert (args.seed, leftover, os.environ) == (2, [], {"KEPT": "mine", "NEW": "2"})


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.fixed_dictionaries(
        {
            "learning_rate": st.floats(0, 1),
            "seed": st.integers(0, 2**32 - 1),
            "strict": st.booleans(),
            "system": st.text(st.characters(categories=["L", "N", "P", "Zs"]), min_size=1),
        }
    )
)
def test_the_command_line_yaml_json_and_python_agree(tmp_path_factory, values):
    expected = RLHFArguments(
        rlhf_type="grpo", model="m", dataset="d", reward_funcs="r", per_device_train_batch_size=8, **values
    )
    assert parse("", *(f"--{name}={value}" for name, value in values.items())) == expected
    for name, dump in [("a.yaml", yaml.safe_dump), ("a.json", json.dumps)]:
        path = tmp_path_factory.getbasetemp() / name
        path.write_text(dump(values))
        assert parse_args(RLHFArguments, [str(path), *BASE.split()])[0] == expected


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--lerning_rate 1", "Unknown flag --lerning_rate. Did you mean --learning_rate?"),
        ("--per_device_train_batch_size 1 --num_generatons 1", "Did you mean --num_generations?"),
        ("--sequence_parallel_size 2", "not supported: to fit long sequences, use --gradient_checkpointing"),
        ("--deepspeed zero4", "--deepspeed takes zero0, zero1, zero2, zero3, zero2_offload, zero3_offload, JSON"),
        ("--deepspeed zero2 --fsdp fsdp2", "not both"),
        ('--deepspeed {"zero_optimization":{"stage":4}}', "a stage from 0 to 3"),
        ('--deepspeed {"gradient_clipping":0.5}', "but --max_grad_norm makes it 1.0"),
        ('--deepspeed {"optimizer":{"type":"AdamW","params":{"lr":0.1}}}', "its own optimizer"),
        ('--fsdp {"fsdp":"hybrid_shard"}', "hybrid_shard, which is not one of"),
        ('--fsdp {"fsdp_config":{"fsdp_version":1}}', "version 1, which is not supported"),
        ("--deepspeed zero3 --quant_method bnb --quant_bits 4", "Quantised weights cannot be sharded"),
        ('--router_aux_loss_coef 1 --gradient_checkpointing_kwargs {"use_reentrant":true}', "gets no gradient"),
        ("--async_generate true --use_vllm true", "needs a rollout server"),
        ("--structured_outputs_regex a+", "Give --use_vllm true"),
        ("--use_vllm true --top_p 0.9 --rollout_importance_sampling_mode token_mask", "unfiltered log-probs"),
        ("--vllm_server_host a b --vllm_server_port 1 2 3", "one port for each"),
        ("--vllm_server_base_url localhost:8000", "is not a URL"),
        ("--teacher_model_server http://me:secret@localhost", "must not hold a password"),
        ('--teacher_model_server [{"url":"http://a"},{"url":"http://b"}]', "each needs tags"),
        ("--teacher_model_server [1]", "takes a URL, or JSON"),
        ("--rlhf_type gkd --teacher_model_server http://localhost", "Give --gkd_logits_topk"),
        ("--rlhf_type kto", "kto is not supported. Use one of: grpo, gkd, dpo"),
        ("--rlhf_type dpo --loss_type dapo", "dapo is not DPO's"),
        ("--rlhf_type dpo --beta 0", "no gradient"),
        ("--loss_type ipo", "ipo is not GRPO's"),
        ("--eval_temperature 0 --num_generations_eval 2", "one completion only"),
        ("--lora_rank 1.5", "--lora_rank takes a whole number"),
        ("--learning_rate nan", "--learning_rate takes a number"),
        ("--strict maybe", "--strict takes true or false"),
        ("--system two words", "--system takes one value"),
        ("--columns {a:b}", "--columns takes a JSON object"),
        ("--temperature 0", "--temperature must be above 0"),
        ("--num_generations 3", "whole groups"),
        ("--generation_batch_size 16 --steps_per_generation 3", "--generation_batch_size 16 must be"),
        ("--warmup_ratio 0.1 --warmup_steps 2", "not both"),
        ("--loss_type real --generation_batch_size 8 --per_device_train_batch_size 4", "real compares whole groups"),
        ("--loss_type real --top_entropy_quantile 0.2", "no per-token term"),
        ("--advantage_reweight rlsd --sdar_loss_coef 0.1", "Give one"),
        ("--streaming true", "needs --max_steps"),
        ("--quant_bits 4", "give --quant_method bnb"),
        ("--quant_method bnb --quant_bits 4 --tuner_type full", "cannot be trained"),
        ("--torch_dtype float32 --bf16 true", "disagree"),
        ("--adapters a --tuner_type full", "needs --tuner_type lora"),
        (f"{GKD} --seq_kd true", "sample the teacher's responses once"),
        (f"{GKD} --beta 2", "at most 1"),
    ],
)
def test_bad_flags_are_explained(capsys, extra, message):
    assert main(["rlhf", *f"{BASE} {extra}".split()]) == 2
    assert message in capsys.readouterr().err


def test_flags_without_effect_are_named(log):
    assert parse().idle_flags() == {}
    assert set(parse("--lmbda 1 --padding_free true --tuner_type full --lora_rank 2").idle_flags()) == {
        "lmbda",
        "padding_free",
        "lora_rank",
    }
    RLHFArguments.from_command_line(f"{BASE} --nope 1 --ignore_args_error".split())
    assert "Unknown flag --nope" in log.text


def test_each_idle_rule_names_flags_that_exist():
    names = [item.name for item in fields(RLHFArguments)]
    assert all(fnmatch.filter(names, pattern) for rule in IDLE_RULES for pattern in rule.patterns.split())


@pytest.mark.parametrize(
    ("extra", "idle"),
    [
        ("--loss_type cispo --epsilon 0.1 --epsilon_high 4", {"epsilon"}),
        ("--loss_type sapo --tau_pos 2 --epsilon_high 0.3 --fipo_clip_range 0.1", {"epsilon_high", "fipo_clip_range"}),
        ("--loss_type real --scale_rewards group", {"scale_rewards"}),
        ("--scale_rewards gdpo --kl_in_reward true", {"kl_in_reward"}),
        ("--advantage_estimator rloo --beta 0", set()),
        ("--lmbda 0 --top_k 5", {"lmbda"}),
        ("--sleep_level 1 --vllm_mode server", {"sleep_level", "vllm_mode"}),
        ("--use_vllm true --sleep_level 1 --vllm_server_timeout 5", {"vllm_server_timeout"}),
        ("--use_vllm true --sleep_level 1 --vllm_server_port 9 --vllm_server_timeout 5", {"sleep_level"}),
        (f"{GKD} --lmbda 0 --top_k 5", {"reward_funcs", "top_k"}),
        ("--soft_cache_length 4 --cosine_max_len 9 --reward_funcs cosine", {"soft_cache_length"}),
        (
            f"{GKD} --loss_type dapo --chord_mu_peak 1 --lmbda 1 --sft_alpha 1",
            {"reward_funcs", "loss_type", "chord_mu_peak", "sft_alpha"},
        ),
    ],
)
def test_a_flag_of_another_variant_is_idle(extra, idle):
    assert set(parse(extra).idle_flags()) == idle


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("", ("group", False, 0.2)),
        ("--advantage_estimator rloo --epsilon 0.1", ("none", True, 0.1)),
        ("--advantage_estimator reinforce_plus_plus --loss_type cispo", ("batch", True, 5)),
        ("--advantage_estimator rloo --scale_rewards gdpo", ("gdpo", False, 0.2)),
        ("--loss_type real", ("none", False, 0.2)),
    ],
)
def test_defaults_follow_the_variant(extra, expected):
    args = parse(extra)
    assert (args.scale_rewards, args.kl_in_reward, args.epsilon_high) == expected


def test_every_flag_is_read_and_none_is_also_refused():
    source = "".join(
        path.read_text() for path in Path(swift.__file__).parent.rglob("*.py") if path.parent.name != "arguments"
    )
    names = {item.name for cls in COMMANDS.values() for item in fields(cls)}
    unread = {name for name in names if not re.search(rf"(args|self|flags)\.{name}\b", source)}
    # transformers' callback reads the first three, and the others are resolved into what is read.
    indirect = {
        "logging_steps",
        "save_steps",
        "eval_steps",
        "bf16",
        "fp16",
        "ignore_args_error",
        "steps_per_generation",
    }
    indirect |= {"vllm_server_host", "vllm_server_port", "vllm_server_base_url"}
    indirect |= {"external_plugins", "load_args"}
    assert unread == {
        *indirect,
        *(item.name for group in (NeedlessFlags, NeedlessServerFlags, NeedlessInferFlags) for item in fields(group)),
    } - {"template", "vllm_max_lora_rank"}
    assert not names & set(UNSUPPORTED_FLAGS)


def test_help_explains_every_flag_in_groups(capsys):
    assert main(["rlhf", "--help"]) == 0
    text = capsys.readouterr().out
    assert all(re.search(rf"\n  --{item.name}\b.*\n      \S", text) for item in fields(RLHFArguments))
    assert "\nSampling:\n" in text and "\nGKD:\n" in text


def test_help_and_flag_checks_import_nothing_heavy():
    script = f"""
import sys
from swift import RLHFArguments, rlhf_main
from swift.cli.main import main
from swift.utils import parse_args
parse_args(RLHFArguments, "{BASE} --external_plugins missing.py".split())
assert [main(words) for words in (["--help"], ["rlhf", "-h"], ["rlhf", "--modle", "x"])] == [0, 0, 2]
assert not {{"torch", "transformers", "numpy", "datasets"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize("package", [swift, swift.utils])
def test_every_export_resolves(package):
    assert all(getattr(package, name) is not None for name in package.__all__)
    assert set(package.__all__) <= set(dir(package))
    assert not hasattr(package, "nope")


@pytest.mark.parametrize("base", [object, torch.nn.Module])
def test_patch_getattr(base):
    class Wrapper(base):
        def __init__(self):
            super().__init__()
            self.inner, self.in_features = torch.nn.Linear(2, 3), "own"

    patch_getattr(Wrapper, "inner")
    first = Wrapper.__getattr__
    patch_getattr(Wrapper, "inner")
    assert Wrapper.__getattr__ is first
    assert (Wrapper().out_features, Wrapper().in_features) == (3, "own")
    assert not hasattr(Wrapper(), "nope")
    assert not hasattr(object.__new__(Wrapper), "out_features")


def test_logged_text_cannot_drive_the_terminal(capsys):
    get_logger().info("%s", "\x1b[2J[bold]")
    assert capsys.readouterr().err == "[INFO:swift] \\x1b[2J[bold]\n"


def test_a_bad_config_file_is_named(tmp_path):
    for text, message in [("seed: [", "Cannot parse"), ("- seed", "must map"), ("seed: many", "a.yaml: --seed takes")]:
        (tmp_path / "a.yaml").write_text(text)
        with pytest.raises(UserError, match=message):
            parse_args(RLHFArguments, [str(tmp_path / "a.yaml")])


def test_keywords_behave_like_flags(log):
    base = json.loads(parse().to_json_string())
    del base["swift_version"]
    assert RLHFArguments(**base, max_new_tokens=7, seq_kd=False) == parse(
        "--max_new_tokens 7 --sequence_parallel_size=1"
    )
    assert "--seq_kd has no effect" in log.text
    for keywords, message in [
        ({"lerning_rate": 1}, "Did you mean --learning_rate"),
        ({"sequence_parallel_size": 2}, "to fit long sequences"),
    ]:
        with pytest.raises(UserError, match=message):
            RLHFArguments(**base, **keywords)
