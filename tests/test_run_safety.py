"""A run loses no step, takes over no other run, and leaks no secret."""

import json
import os
import signal
import sys
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import yaml
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback

from swift import GRPOConfig, GRPOTrainer, RLHFArguments, SftArguments, load_dataset, rlhf_main, sft_main
from swift.arguments import ReportArguments
from swift.callbacks import TrainerCallback
from swift.cli import main as cli
from swift.trainers.checkpoint import list_checkpoints
from swift.utils import UserError
from swift.utils.redaction import redact_flags, redact_text


def run(flags):
    return rlhf_main(RLHFArguments(**flags))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def load_weights(checkpoint):
    return load_file(Path(checkpoint, "model.safetensors"))


def make_callback(event, action):
    def handle_event(self, args, state, control, **kwargs):
        action(state)

    return type("Hook", (TrainerCallback,), {event: handle_event})()


def test_resuming_the_newest_checkpoint_refuses_another_experiment(flags, files, tmp_path):
    given = flags(resume_from_checkpoint=True, save_total_limit=1, max_steps=1)
    checkpoint = run(given)["last_model_checkpoint"]
    expected = read_files(tmp_path / "out")
    for change, message in [
        ({"loss_type": "dapo", "beta": 0.1}, r"(?s)--loss_type was 'grpo', and is now 'dapo'.*--beta was 0.04"),
        ({"reward_funcs": "format"}, "--reward_funcs was"),
        ({"system": "Be brief."}, "--system was None"),
        ({"rlhf_type": "gkd", "teacher_model": files["teacher_model"]}, "--rlhf_type was 'grpo', and is now 'gkd'"),
        ({"dataset": files["hinted_dataset"]}, "--dataset"),
        ({"model": tiny.save(tmp_path / "other", seed=5)}, "--model"),
    ]:
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(given | change | {"max_steps": 2}))
        with pytest.raises(UserError, match=message):
            rlhf_main([tmp_path / "run.yaml"])
    assert read_files(tmp_path / "out") == expected
    forked = run(given | {"resume_from_checkpoint": checkpoint, "beta": 0.1, "max_steps": 2})
    assert Path(forked["last_model_checkpoint"]).parent != Path(checkpoint).parent


def test_grpo_does_not_resume_an_sft_run(flags):
    given = flags(resume_from_checkpoint=True)
    sft_main(SftArguments(max_steps=1, **{name: given[name] for name in ("model", "dataset", "output_dir")}))
    with pytest.raises(UserError, match="--rlhf_type was 'sft', and is now 'grpo'"):
        run(given)


def test_a_python_trainer_does_not_resume_another_reward(make_trainer):
    settings = {"save_strategy": "steps", "resume_from_checkpoint": True}
    make_trainer(tiny.model(), **settings).train()
    with pytest.raises(UserError, match=r"--reward_funcs was \['mean_id'\]"):
        make_trainer(tiny.model(), rewards=lambda completions: [0.0] * len(completions), **settings)


@pytest.mark.parametrize("source", ["file", "list", "arrow"])
def test_a_resume_refuses_one_edited_row_and_accepts_a_moved_file(make_offline, tmp_path, source):
    def build_trainer(name, rows):
        if source == "file":
            rows = load_dataset(tiny.write_jsonl(tmp_path / name, rows))[0]
        rows = datasets.Dataset.from_list(rows) if source == "arrow" else rows
        return make_offline("sft", tiny.model(), rows, save_strategy="steps", resume_from_checkpoint=True)

    build_trainer("first.jsonl", tiny.rows(600)).train()
    assert build_trainer("moved.jsonl", tiny.rows(600)).resume_from
    edited = tiny.rows(600)
    edited[1]["solution"] = "3"
    with pytest.raises(UserError, match="other training rows"):
        build_trainer("first.jsonl", edited)


def test_a_run_directory_has_one_writer(make_trainer):
    def start_second_run(state):
        with pytest.raises(UserError, match="another run is writing"):
            make_trainer(tiny.model(), add_version=False)
        with pytest.raises(UserError, match="another run is writing"):
            built_earlier.train()
        steps.append(state.global_step)

    steps, built_earlier = [], make_trainer(tiny.model(), add_version=False)
    callbacks = [make_callback("on_step_end", start_second_run)]
    make_trainer(tiny.model(), parts={"callbacks": callbacks}, add_version=False).train()
    assert steps == [1]
    assert built_earlier.train()["global_step"] == 1


@pytest.mark.parametrize(
    ("event", "saved_step"),
    [
        ("on_step_begin", 2),
        ("on_pre_optimizer_step", 2),
        ("on_optimizer_step", 3),
        ("on_step_end", 2),
        ("on_log", 2),
        ("on_evaluate", 2),
    ],
)
def test_a_callback_that_raises_loses_no_step(make_offline, event, saved_step):
    def fail(state):
        if state.global_step == 2:
            raise ZeroDivisionError

    def build_trainer(callbacks=(), **settings):
        parts = {"callbacks": callbacks, "eval_dataset": tiny.pairs()[:2]}
        settings["metric_for_best_model"] = "token_acc"  # it does not improve, so only step 1 is saved as the best
        return make_offline("sft", tiny.model(), parts=parts, max_steps=4, eval_steps=1, **settings)

    trainer = build_trainer([make_callback(event, fail)], save_strategy="steps")
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert list_checkpoints(trainer.run_folder)[-1].name == f"checkpoint-{saved_step}"
    resumed, unbroken = build_trainer(resume_from_checkpoint=True), build_trainer()
    resumed.train()
    unbroken.train()
    tiny.assert_same(resumed.model.state_dict(), unbroken.model.state_dict(), 0)


def test_a_resume_survives_truncated_files(flags):
    given = flags(save_steps=1, log_completions=True, resume_from_checkpoint=True)
    last = Path(run(given)["last_model_checkpoint"])
    logs = [last.with_name("logging.jsonl"), last.with_name("completions.jsonl")]
    for path in [last / "trainer_state.json", *logs]:
        os.truncate(path, path.stat().st_size - 20)
    with pytest.raises(UserError, match=r"trainer_state\.json is damaged"):
        run(given | {"resume_from_checkpoint": last})
    assert run(given)["global_step"] == 2
    assert tiny.read_jsonl(logs[0])[-2]["step"] == 2
    assert [line["step"][0] for line in tiny.read_jsonl(logs[1])] == ["1", "2"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_stopped_run_writes_its_report(make_trainer, error):
    def reward(completion_ids, trainer_state):
        if trainer_state.global_step == 1:
            if error is ZeroDivisionError:
                raise error
            os.kill(os.getpid(), signal.SIGTERM)
        return list(map(sum, completion_ids))

    trainer = make_trainer(tiny.model(), rewards=reward, max_steps=3)
    with pytest.raises(error):
        trainer.train()
    assert (trainer.run_folder / "report.html").is_file()


def test_a_diverged_run_logs_its_last_steps(make_offline):
    trainer = make_offline("sft", model := tiny.model(), max_steps=20, logging_steps=20)
    trainer.add_callback(make_callback("on_step_end", lambda state: model.model.norm.weight.data.fill_(torch.nan)))
    with pytest.raises(UserError, match="not finite"):
        trainer.train()
    assert tiny.read_jsonl(trainer.run_folder / "logging.jsonl")[-1]["grad_norm"] is None


def test_a_second_run_in_a_directory_has_its_own_logs(make_trainer, tmp_path):
    make_trainer(tiny.model(), add_version=False, log_completions=True).train()
    expected = (tmp_path / "out/completions.jsonl").read_text()
    make_trainer(tiny.model(), add_version=False).train()
    assert not (tmp_path / "out/completions.jsonl").exists()
    assert len(tiny.read_jsonl(tmp_path / "out/logging.jsonl")) == 2
    assert (tmp_path / "out/previous-1/completions.jsonl").read_text() == expected


@pytest.mark.parametrize("words", ["--output o.html A B", "A --output=o.html B", "--runs A B --output o.html"])
def test_the_report_takes_runs_anywhere(words):
    args = ReportArguments.from_command_line(words.split())
    assert (args.runs, args.output) == (["A", "B"], "o.html")


@pytest.mark.parametrize("suffix", [".yaml", ".json"])
def test_no_secret_reaches_the_run_directory(flags, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    engine_kwargs = {"hf_token": "hunter2", "loader": {"url": "https://ann:hunter2@example.org", "auth": "hunter2"}}
    config = flags(max_steps=1, report_to="tensorboard", ENV={"JUDGE": "hunter2", "NNODES": 1})
    config["vllm_engine_kwargs"] = engine_kwargs if suffix == ".yaml" else json.dumps(engine_kwargs)
    (path := tmp_path / f"run{suffix}").write_text(json.dumps(config))
    copy = Path(rlhf_main([path])["last_model_checkpoint"]).with_name(path.name)
    assert os.environ.pop("JUDGE") == "hunter2"
    assert [file for file, content in read_files(tmp_path / "out").items() if b"hunter2" in content] == []
    assert RLHFArguments.from_command_line([copy]).max_steps == 1
    assert "JUDGE" not in os.environ
    assert yaml.safe_load(copy.read_text())["ENV"] == {"JUDGE": None, "NNODES": 1}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at http://ann:p@ss@host:80/a@b", "at http://***@host:80/a@b"),
        ("s3://ann:a/b@bucket/x", "s3://***@bucket/x"),
        ("https://host/a.png?w=1&X-Amz-Signature=abc&h=2", "https://host/a.png?w=1&X-Amz-Signature=***&h=2"),
        ("""got '{"hf_token": "abc",'""", """got '{"hf_token": "***",'"""),
        ("http://host:80/a@b hf://datasets/a@main ann@host", "http://host:80/a@b hf://datasets/a@main ann@host"),
    ],
)
def test_credentials_are_redacted(text, expected):
    assert redact_text(text) == expected


def test_what_inference_restores_is_not_redacted():
    flags = {"system": "See ftp://a:b@c.", "config_overrides": {"image_token": "<i>"}, "max_tokens_per_pass": 8}
    assert redact_flags(flags) == flags


def test_errors_show_no_credentials_or_terminal_escapes(monkeypatch, capsys, tmp_path):
    message, expected = "\x1b[2J http://ann:hunter2@host", r"\x1b[2J http://***@host"
    assert str(UserError(message)) == expected
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    (tmp_path / "run.yaml").write_text("ENV:\n  JUDGE: hunter2: x")
    monkeypatch.setattr(cli, "main", lambda argv, main=cli.main: main(argv) and 0)  # status 2 may end this process
    with pytest.raises(SystemExit):
        cli.run(["rlhf", str(tmp_path / "run.yaml")])
    sys.excepthook(OSError, OSError(message), None)
    output = capsys.readouterr().err
    assert "line 2" in output and expected in output and "hunter2" not in output


@pytest.mark.parametrize(
    "change",
    [
        {"loss_type": "cispo"},
        {"loss_type": "cispo", "epsilon_high": 0.2},
        {"epsilon": 0.3},
        {"advantage_estimator": "rloo"},
        {"advantage_estimator": "rloo", "kl_in_reward": False, "scale_rewards": "group"},
        {"per_device_train_batch_size": 16, "save_steps": 7},
        {"gradient_accumulation_steps": 4},
    ],
)
@pytest.mark.parametrize(
    ("kind", "required"), [(GRPOConfig, {}), (RLHFArguments, {"rlhf_type": "grpo", "model": "m", "dataset": "d"})]
)
def test_replace_derives_defaults_again(kind, required, change):
    given = required | {"per_device_train_batch_size": 8}
    actual, expected = replace(replace(kind(**given), seed=1), **change), kind(**given | change, seed=1)
    assert actual == expected
    assert actual.given("*") == expected.given("*")


def test_replace_keeps_what_was_given_or_assigned():
    config = GRPOConfig(per_device_train_batch_size=8, epsilon_high=0.2)
    config.beta = 0.5
    replaced = replace(config, loss_type="cispo")
    assert (replaced.epsilon_high, replaced.beta) == (0.2, 0.5)


@pytest.mark.parametrize("name", ["compute_loss", "training_step", "create_optimizer", "_compute_advantages"])
def test_an_override_that_would_be_ignored_is_refused(make_trainer, template, name):
    subclass = type("Custom", (GRPOTrainer,), {name: lambda *args: None})
    with pytest.raises(UserError, match=rf"Custom\.{name} would never be called"):
        subclass(tiny.model(), args=GRPOConfig(per_device_train_batch_size=8), template=template, train_dataset=[])
    trainer = make_trainer(tiny.model(), dry_run=True)
    setattr(trainer, name, print)
    with pytest.raises(UserError, match=name):
        trainer.train()


def score_peak_at_step_two(completion_ids, prompt_id, trainer_state):
    if prompt_id[0].startswith("eval"):
        return [-abs(trainer_state.global_step - 2)] * len(completion_ids)
    return list(map(sum, completion_ids))


@pytest.fixture
def make_early_stopping_trainer(make_trainer):
    def build(**settings):
        parts = {"eval_dataset": tiny.rows(1), "callbacks": [EarlyStoppingCallback(2)]}
        settings = {"eval_steps": 1, "max_steps": 9, "max_completion_length": 3} | settings
        return make_trainer(tiny.model(), rewards=score_peak_at_step_two, parts=parts, **settings)

    return build


@pytest.mark.parametrize(("settings", "last_step"), [({}, 4), ({"greater_is_better": False}, 3)])
def test_early_stopping_needs_no_checkpoints(make_early_stopping_trainer, settings, last_step):
    assert make_early_stopping_trainer(**settings).train()["global_step"] == last_step


def test_early_stopping_resumes_and_the_best_weights_are_loaded(make_early_stopping_trainer):
    settings = {"save_strategy": "steps", "resume_from_checkpoint": True, "load_best_model_at_end": True}
    make_early_stopping_trainer(max_steps=3, **settings).train()
    result = (trainer := make_early_stopping_trainer(**settings)).train()
    assert (result["global_step"], Path(result["best_model_checkpoint"]).name) == (4, "checkpoint-2")
    best, last = (load_weights(result[f"{name}_model_checkpoint"]) for name in ("best", "last"))
    tiny.assert_same({name: trainer.model.state_dict()[name] for name in best}, best, 0)
    assert not torch.equal(best["model.norm.weight"], last["model.norm.weight"])


def test_a_dry_run_takes_callbacks_and_checks_them(make_trainer):
    trainer = make_trainer(tiny.model(), dry_run=True)
    trainer.add_callback(TrainerCallback)
    assert trainer.train()["max_steps"] == 1
    with pytest.raises(UserError, match="EarlyStoppingCallback needs evaluation"):
        trainer.add_callback(EarlyStoppingCallback())
    with pytest.raises(UserError, match="--load_best_model_at_end needs evaluation"):
        make_trainer(tiny.model(), load_best_model_at_end=True, save_strategy="steps")


def test_swanlab_gets_the_metrics(make_trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("SWANLAB_MODE", "offline")
    monkeypatch.chdir(tmp_path)
    swanlab = pytest.importorskip("swanlab")
    make_trainer(tiny.model(), report_to="swanlab", run_name="first-try").train()
    swanlab.finish()
    recorded = b"".join(read_files(tmp_path / "swanlog").values())
    assert b"train/reward" in recorded and b"first-try" in recorded


@pytest.mark.parametrize("preset", ["zero1", "zero2", "zero2_offload", "zero3"])
def test_deepspeed_sums_gradients_in_fp32(make_offline, preset):
    def measure_norm(scales):
        for scale in scales:
            for loss in trainer.losses(deepcopy(samples), trainer.metrics):
                trainer.backend.backward(scale * loss)
        return trainer.backend.step()

    trainer = make_offline("sft", tiny.model().bfloat16(), deepspeed=preset, learning_rate=0, use_cpu=True)
    samples = trainer.next_samples(1, with_reply=True)
    # bf16 has 8 significant bits, so it would round each small term away.
    assert measure_norm([1024, 1, 1, 1]) / measure_norm([1024]) == pytest.approx(1027 / 1024, abs=5e-4)
