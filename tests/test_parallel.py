"""Each back end on two real processes, against one process with the same step."""

import json
import re
from pathlib import Path

import processes
import pytest
import serving
import tiny
import turns
from safetensors.torch import load_file
from tiny import assert_same, assert_same_gradients

from swift import RLHFArguments, rlhf_main
from swift.cli.main import main

BACKENDS = {
    "ddp": {},
    "fsdp2": {"fsdp": "fsdp2"},
    "fsdp2_offload": {"fsdp": "fsdp2_offload"},
    **{name: {"deepspeed": name} for name in ("zero1", "zero2", "zero2_offload", "zero3", "zero3_offload")},
}
# With these, AdamW moves each weight by minus its gradient, which it would otherwise scale away.
AS_SGD = {"adam_epsilon": 1e4, "learning_rate": 1e4, "weight_decay": 0, "lr_scheduler_type": "constant"}
FULL = {"tuner_type": "full"}
GRPO = {"rlhf_type": "grpo", "reward_funcs": "spread", "num_generations": 4}
GKD = {"rlhf_type": "gkd", "teacher_model": "teacher"}
BASIC = {
    # Three groups, so that the processes have different numbers of passes. Step 2 resumes with samples in hand.
    "grpo-lora": GRPO | {"steps_per_generation": 6, "log_entropy": True},
    "grpo-full": GRPO
    | FULL
    | {"loss_type": "dapo", "top_entropy_quantile": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1},
    "gkd-lora": GKD | {"lmbda": 1, "gradient_checkpointing": False},
    "gkd-full": GKD | FULL | {"lmbda": 0, "max_grad_norm": 0.01},
    # At each step one process has nothing to train, or neither has.
    "idle": GRPO
    | {
        "reward_funcs": "only_one_row",
        "beta": 0,
        "dataset_shuffle": False,
        "overlong_filter": True,
        "max_completion_length": 5,
    },
}
ADAMW = {"adam_epsilon": 1e-8, "learning_rate": 1e-3}
OTHERS = {
    "images": GRPO | {"model": "seeing", "dataset": "pictured"},
    "trained-tower": GRPO
    | FULL
    | {"model": "seeing", "dataset": "pictured", "freeze_vit": False, "freeze_aligner": False},
    "hybrid-images": GKD | {"model": "hybrid", "teacher_model": "seeing", "dataset": "pictured", "freeze_vit": False},
    "experts": GRPO | FULL | {"model": "experts", "gradient_checkpointing_kwargs": '{"use_reentrant": true}'},
    "new-head": GRPO
    | FULL
    | {
        "model": "headless",
        "loss_type": "real",
        "val_dataset": "rows",
        "chord_sft_dataset": "rows",
        "chord_mu_peak": 0.5,
    },
    "adapters": GRPO
    | {"adapters": "adapter", "ref_adapters": "adapter", "teacher_model": "student", "dataset": "hinted"},
    "initial-adapter": GRPO | {"adapters": "adapter", "beta": 1},
    "own-teacher": GKD
    | {"teacher_model": "student", "dataset": "hinted", "modules_to_save": "lm_head", "use_dora": True},
    "remote-teacher": GKD | {"teacher_model": None, "teacher_model_server": "remote", "gkd_logits_topk": 5},
    "server": GRPO | {"use_vllm": True, "vllm_server_base_url": "server", "async_generate": True},
    "turns": GRPO | {"model": "thinker", "multi_turn_scheduler": "insist", "max_turns": 3, "max_completion_length": 30},
    "turns-server": GKD
    | {
        "lmbda": 1,
        "multi_turn_scheduler": "insist",
        "max_turns": 2,
        "use_vllm": True,
        "vllm_server_base_url": "server",
    },
    "sft": {"max_completion_length": None, "lora_dropout": 0, "val_dataset": "rows"},
    "dpo": FULL | {"rlhf_type": "dpo", "dataset": "pairs", "rpo_alpha": 0.5, "val_dataset": "pairs"},
    "stopped": GKD | {"callbacks": "stops_on_one", "lmbda": 0},
    "not-finite": GKD | {"callbacks": "not_finite", "lmbda": 0, "max_steps": 3},
}
CASES = {
    f"{name}-{backend}": (name, own)
    for backend, own in BACKENDS.items()
    for name in BASIC
    if backend in ("ddp", "fsdp2", "zero2", "zero3") or name in ("grpo-lora", "gkd-full", "idle")
}
CASES |= {f"{name}-{backend}": (name, BACKENDS[backend]) for backend in ("ddp", "fsdp2", "zero3") for name in OTHERS}
CASES |= {
    "trained-tower-zero2": ("trained-tower", BACKENDS["zero2"]),
    "not-finite-zero2": ("not-finite", BACKENDS["zero2"]),
    "sharded-teacher": ("gkd-lora", {"teacher_deepspeed": "zero3"}),
    "whole-teacher": ("gkd-lora", {"deepspeed": "zero3", "teacher_deepspeed": "zero2"}),
    "kept-gathered": ("grpo-full", {"fsdp": '{"fsdp": "shard_grad_op auto_wrap"}'}),
    "zero0": ("gkd-lora", {"deepspeed": "zero0"}),
    "json-file": ("gkd-full", {"deepspeed": "json"}),
}
# These round otherwise on two processes, so they are compared more loosely.
ROUNDED = {
    f"{dtype}-{backend}": (name, BACKENDS[backend] | ADAMW | {"torch_dtype": dtype})
    for backend in ("ddp", "fsdp2", "zero2", "zero3")
    for dtype, name in {"bfloat16": "gkd-full", "float16": "dataset-lora"}.items()
    if (dtype, backend[:4]) != ("float16", "zero")  # which DeepSpeed refuses on most CPUs
} | {
    f"4bit-{one}": ("dataset-lora", BACKENDS[one] | {"quant_method": "bnb", "quant_bits": 4})
    for one in ("ddp", "zero2")
}
OTHERS["dataset-lora"] = GKD | {"lmbda": 0}
RESUMED = [
    case for case, (name, _) in CASES.items() if name in ("grpo-lora", "grpo-full", "gkd-full", "initial-adapter")
] + [*ROUNDED]
ZERO_JSON = {
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 500, "stage3_param_persistence_threshold": 0},
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
}


def marked(cases):
    """Every back end and every recipe is among the unmarked."""
    core = (
        "grpo-lora-.*|(grpo-full|gkd-lora|idle|trained-tower|bfloat16)-(fsdp2|zero3)|(gkd-full|idle|4bit)-zero2|"
        "(images|hybrid-images|experts|own-teacher|not-finite)-zero3|(new-head|adapters|server|turns)-fsdp2|"
        "(remote-teacher|turns-server|stopped|idle|float16)-ddp|kept-gathered|sft-zero3|dpo-fsdp2|sharded-teacher"
    )
    return [pytest.param(case, marks=[] if re.fullmatch(core, case) else pytest.mark.thorough) for case in cases]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, files, request):
    """The folder with each selected case's run, and a function that gives a recipe's flags for one process."""
    folder = tmp_path_factory.mktemp("parallel")
    (folder / "plugin.py").write_text(processes.PLUGIN)
    (folder / "zero.json").write_text(json.dumps(ZERO_JSON))
    tiny.model(lora=True).save_pretrained(folder / "adapter")
    tiny.model(tie_word_embeddings=False).model.save_pretrained(folder / "headless")
    tiny.tokenizer().save_pretrained(folder / "headless")
    student = tiny.save(folder / "student", **tiny.UNEVEN)
    with serving.in_thread(student) as url, serving.in_thread(files["teacher_model"], False) as remote:
        named = {
            "student": student,
            "teacher": files["teacher_model"],
            "seeing": tiny.save(folder / "seeing", family="qwen3_vl"),
            "hybrid": tiny.save(folder / "hybrid", family="qwen3_5"),
            "thinker": turns.save_thinker(folder / "thinker"),
            "experts": tiny.save(folder / "experts", family="qwen3_moe"),
            "pictured": tiny.write_pictured(folder / "pictured.jsonl", text_rows=6),
            "rows": files["dataset"],
            "pairs": tiny.write_jsonl(folder / "pairs.jsonl", tiny.pairs()),
            "hinted": files["hinted_dataset"],
            "server": url,
            "remote": remote,
            "json": str(folder / "zero.json"),
        } | {name: str(folder / name) for name in ("adapter", "headless")}

        def flags(name, output, **more):
            common = {
                "model": "student",
                "dataset": "rows",
                "external_plugins": folder / "plugin.py",
                "output_dir": folder / output,
                "add_version": False,
                "per_device_train_batch_size": 4,
                "gradient_accumulation_steps": 3,
                "max_completion_length": 12,
                "max_tokens_per_pass": 90,
                "max_steps": 2,
                "save_steps": 1,
                "logging_steps": 1,
                "use_cpu": True,
                "report_to": "none",
            }
            given = common | AS_SGD | (BASIC | OTHERS)[name] | more
            return {key: named.get(value, value) for key, value in given.items() if value is not None}

        asked = {item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec")}
        cases = {case: recipe for case, recipe in (CASES | ROUNDED).items() if case in asked}
        halved = {"per_device_train_batch_size": 2}
        first = [flags(name, case, **own | halved) for case, (name, own) in cases.items()]
        again = [
            flags(name, f"{case}-resumed", resume_from_checkpoint=folder / case / "checkpoint-1", **own | halved)
            for case, (name, own) in cases.items()
            if case in RESUMED
        ]
        processes.run_all(folder, first + again)
        for name in {name for name, _ in cases.values()}:
            for own in (flags(name, name), flags(name, f"{name}-start", max_steps=1, learning_rate=0)):
                assert main(processes.words(own)) == 0
        yield folder, flags


def weights(run_folder, step):
    return load_file(next(Path(run_folder, f"checkpoint-{step}").glob("*.safetensors")))


@pytest.mark.parametrize("case", marked(CASES))
def test_two_processes_give_the_one_process_gradient_and_log(runs, case):
    folder, name = runs[0], CASES[case][0]
    start, lines = (
        weights(folder / f"{name}-start", 1),
        [tiny.read_jsonl(folder / run / "logging.jsonl") for run in (case, name)],
    )
    for step in range(1, lines[1][-1]["global_step"] + 1):
        moved = [{key: own - start[key] for key, own in weights(folder / run, step).items()} for run in (case, name)]
        assert_same_gradients(*moved, share=1e-3)
    for ours, alone in zip(*(own[:-1] for own in lines), strict=True):
        assert ours.keys() == alone.keys()
        for key in (
            key for key in alone if not any(word in key for word in ("second", "time", "memory", "speed", "computed"))
        ):
            assert ours[key] == alone[key] or ours[key] == pytest.approx(alone[key], rel=2e-3, abs=1e-4), key


@pytest.mark.parametrize("case", marked(ROUNDED))
def test_narrow_types_give_about_the_float32_gradient(runs, case):
    ours, alone = (tiny.read_jsonl(runs[0] / run / "logging.jsonl")[0] for run in (case, ROUNDED[case][0]))
    for key in ("loss", "grad_norm"):
        assert ours[key] == pytest.approx(alone[key], rel=0.3 if "4bit" in case else 0.05)


@pytest.mark.parametrize("case", marked(RESUMED))
def test_resuming_is_exact(runs, case):
    assert_same(weights(runs[0] / f"{case}-resumed", 2), weights(runs[0] / case, 2), tolerance=0)


@pytest.mark.parametrize("case", marked(case for case in CASES if case.startswith("not-finite")))
def test_a_gradient_that_is_not_finite_in_one_process_skips_the_step_in_all(runs, case):
    assert_same(weights(runs[0] / case, 2), weights(runs[0] / case, 1), tolerance=0)
    assert [line["grad_norm"] is None for line in tiny.read_jsonl(runs[0] / case / "logging.jsonl")[:3]] == [0, 1, 0]


@pytest.mark.parametrize("case", ["grpo-lora-ddp", "grpo-lora-fsdp2"])
def test_resuming_on_another_number_of_processes(runs, case):
    (folder, flags), (name, own) = runs, CASES[case]
    rlhf_main(
        RLHFArguments(**flags(name, f"{case}-alone", resume_from_checkpoint=folder / case / "checkpoint-1", **own))
    )
    assert_same(weights(folder / f"{case}-alone", 2), weights(folder / case, 2))


@pytest.mark.thorough
def test_bytes_held_for_each_parameter(flags, tmp_path):
    (tmp_path / "plugin.py").write_text(processes.PLUGIN)
    model = tiny.save(tmp_path / "model", hidden_size=128, intermediate_size=512, num_hidden_layers=8)
    given = flags(model=model, external_plugins=tmp_path / "plugin.py", callbacks="memory", beta=0, **FULL)
    given |= {"add_version": False, "save_strategy": "no", "torch_dtype": "bfloat16", "max_completion_length": 2}
    backends = {name: BACKENDS[name] for name in ("ddp", "fsdp2", "zero2", "zero3")}
    processes.run_all(tmp_path, [given | own | {"output_dir": tmp_path / name} for name, own in backends.items()])
    held = {name: [float((tmp_path / name / f"bytes-{rank}").read_text()) for rank in (0, 1)] for name in backends}
    one_process = 2 + 4 + 4 + 8  # the weight, its fp32 copy, the gradient and AdamW's two moments
    assert held["ddp"] == pytest.approx([one_process] * 2, rel=0.05)
    assert held["fsdp2"] == pytest.approx([16 / 2] * 2, rel=0.05)
    # DeepSpeed holds the same 18, of which stage 2 shards all but the weight's 2.
    assert max(held["zero2"]) < 1.05 * (2 + 16 / 2)
    assert max(held["zero3"]) < 1.05 * 18 / 2
