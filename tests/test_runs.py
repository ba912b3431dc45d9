"""Whole runs: the three ways in, the run folder, checkpoints and resuming."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import assert_same, read_jsonl
from transformers import AutoModelForCausalLM

from swift import GRPOConfig, GRPOTrainer, RLHFArguments, get_model_processor, load_dataset, rlhf_main
from swift.callbacks import TrainerCallback, callbacks_map
from swift.cli.main import main
from swift.pipelines import assembly, models
from swift.rewards import orms
from swift.trainers.backend import Replicated
from swift.trainers.checkpoint import is_format1_run
from swift.utils import UserError, parse_args_from_dict


def run(flags):
    return rlhf_main(RLHFArguments(**flags))


def words(flags):
    return [word for name, value in flags.items() for word in (f"--{name}", str(value))]


def weights(checkpoint):
    return load_file(next(Path(checkpoint).glob("*.safetensors")))


def untimed(result):
    return [
        {k: v for k, v in line.items() if not re.search("time|seconds|speed|memory", k)}
        for line in result["log_history"]
    ]


def test_every_way_in_gives_the_same_weights(flags, tmp_path):
    given = flags(tuner_type="full")
    expected = weights(run(given)["last_model_checkpoint"])
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(given | {"max_steps": 9}))
    assert main(["rlhf", *words(given)]) == 0
    assert main(["rlhf", str(tmp_path / "run.yaml"), "--max_steps", "2"]) == 0
    model, _ = get_model_processor(given["model"], "float32")
    config = parse_args_from_dict(GRPOConfig, given)
    GRPOTrainer(
        model, reward_funcs=[orms["spread"]()], args=config, train_dataset=load_dataset(given["dataset"])[0]
    ).train()

    folders = sorted((tmp_path / "out").iterdir())
    assert [folder.name[:3] for folder in folders] == ["v0-", "v1-", "v2-", "v3-"]
    assert (folders[2] / "run.yaml").is_file()
    for folder in folders:
        assert_same(weights(folder / "checkpoint-2"), expected, 0)


def test_the_run_folder(flags, log):
    result = run(flags(log_completions=True, report_to="tensorboard", split_dataset_ratio=0.25, save_steps=1))
    folder = Path(result["last_model_checkpoint"]).parent
    assert re.fullmatch(r"v0-\d{8}-\d{6}", folder.name)
    assert "Training on cpu" in log.text
    args = json.loads((folder / "args.json").read_text())
    assert (args["beta"], args["generation_batch_size"], "swift_version" in args) == (0.04, 8, True)
    checkpoint_args = json.loads((folder / "checkpoint-2" / "args.json").read_text())
    assert {name: checkpoint_args[name] for name in args} == args | {"use_chat_template": True}
    assert len(read_jsonl(folder / "val_dataset.jsonl")) == 3

    first, evaluation, *_, last = read_jsonl(folder / "logging.jsonl")
    assert last == result
    assert first["global_step/max_steps"] == "1/2"
    assert {"loss", "grad_norm", "learning_rate", "kl", "reward_std", "rewards/Spread/mean", "sampler_gap/mean"} < set(
        first
    )
    assert all(first[f"seconds/{phase}"] > 0 for phase in ("sampling", "rewards", "reference", "update", "optimizer"))
    assert result["best_metric"] == max(line.get("eval_reward", 0) for line in result["log_history"])
    assert 0 < evaluation["eval_reward"] < 1

    completions = read_jsonl(folder / "completions.jsonl")[0]
    assert set(completions) == {
        "step",
        "prompt",
        "completion",
        "Spread",
        "total_reward",
        "num_tokens",
        "finish_reason",
        "prompt_id",
        "advantages",
        "solution",
    }
    assert completions["step"] == ["1"] * 8
    assert completions["Spread"] == orms["spread"]()(completions["completion"])
    events = EventAccumulator(str(next((folder / "runs").iterdir()))).Reload()
    assert events.Scalars("train/reward")[0].value == pytest.approx(first["reward"])


@pytest.fixture
def noisy_reward(monkeypatch):
    def noise(completions, **kwargs):
        return [random.random() + torch.rand(()).item() for _ in completions]

    monkeypatch.setitem(orms, "noise", noise)
    return "noise"


@pytest.mark.parametrize(
    ("rlhf_type", "settings"),
    [
        ("grpo", {}),
        ("grpo", {"tuner_type": "full"}),
        ("grpo", {"torch_dtype": "bfloat16", "modules_to_save": "norm"}),
        ("grpo", {"torch_dtype": "float16"}),
        ("grpo", {"torch_dtype": "bfloat16", "tuner_type": "full"}),
        ("grpo", {"steps_per_generation": 3, "num_iterations": 3}),  # the checkpoint falls inside a rollout
        ("grpo", {"tuner_type": "full", "sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("grpo", {"advantage_estimator": "rloo", "loss_type": "real", "steps_per_generation": 3, "num_iterations": 2}),
        ("grpo", {"streaming": True, "dynamic_sample": True}),
        ("grpo", {"chord_sft_dataset": "dataset", "chord_mu_peak": 0.5}),
        ("grpo", {"teacher_model": "teacher_model", "steps_per_generation": 3}),
        ("gkd", {}),
        ("gkd", {"teacher_model": None, "dataset": "hinted_dataset", "steps_per_generation": 3}),
        ("gkd", {"tuner_type": "full", "steps_per_generation": 3}),
    ],
)
def test_four_steps_equal_two_then_resume_then_two(flags, files, noisy_reward, rlhf_type, settings):
    settings = {name: files.get(value, value) for name, value in settings.items()}
    given = flags(rlhf_type, max_steps=4, save_steps=2, warmup_steps=1, **settings)
    given |= {"reward_funcs": noisy_reward} if rlhf_type == "grpo" else {}
    unbroken = run(given)
    resumed = run(given | {"resume_from_checkpoint": Path(unbroken["last_model_checkpoint"]).with_name("checkpoint-2")})
    assert resumed["last_model_checkpoint"] != unbroken["last_model_checkpoint"]
    assert_same(weights(resumed["last_model_checkpoint"]), weights(unbroken["last_model_checkpoint"]), 0)
    assert untimed(resumed) == untimed(unbroken)


def test_a_finished_run_can_be_made_longer(flags):
    given = flags(lr_scheduler_type="constant", add_version=False)
    longer = run(given | {"max_steps": 4, "resume_from_checkpoint": run(given)["last_model_checkpoint"]})
    unbroken = run(given | {"max_steps": 4, "add_version": True})
    assert_same(weights(longer["last_model_checkpoint"]), weights(unbroken["last_model_checkpoint"]), 0)
    earlier = Path(longer["last_model_checkpoint"]).with_name("checkpoint-2")
    for change in ({}, {"resume_from_checkpoint": earlier}):
        with pytest.raises(UserError, match="checkpoints that this run would replace"):
            run(given | change)
    with pytest.raises(UserError, match="other trained weights"):
        run(given | {"resume_from_checkpoint": earlier, "add_version": True, "lora_alpha": 16})


def test_evaluation_does_not_disturb_training(flags, noisy_reward, files):
    given = flags(reward_funcs=noisy_reward)
    results = [run(given), run(given | {"val_dataset": files["dataset"], "eval_steps": 1})]
    assert sum("eval_reward" in line for line in results[1]["log_history"]) == 2
    assert_same(*(weights(result["last_model_checkpoint"]) for result in results), 0)


@pytest.mark.parametrize("tuner_type", ["lora", "full"])
def test_checkpoints_load_in_plain_peft_and_transformers(flags, files, tuner_type):
    run(flags(max_steps=1))  # imports the plugin
    trainer = assembly.build_trainer(RLHFArguments(**flags(tuner_type=tuner_type)))
    checkpoint, ids = trainer.train()["last_model_checkpoint"], torch.tensor([[3, 4, 5]])
    base = AutoModelForCausalLM.from_pretrained(files["model"])
    before = base(ids).logits
    loaded = (
        PeftModel.from_pretrained(base, checkpoint) if tuner_type == "lora" else type(base).from_pretrained(checkpoint)
    )
    assert_same(loaded(ids).logits, trainer.model.cpu().eval()(ids).logits)
    assert not torch.allclose(loaded(ids).logits, before, atol=1e-2)


def test_the_reference_can_be_an_adapter_or_a_model(flags, files):
    adapter = run(flags(learning_rate=0.1))["last_model_checkpoint"]
    on_itself = run(flags(adapters=adapter, ref_adapters=adapter))
    assert on_itself["log_history"][0]["kl"] < 1e-9 < on_itself["log_history"][1]["kl"]
    assert set(weights(on_itself["last_model_checkpoint"])) == set(weights(adapter))
    assert run(flags(adapters=adapter, ref_model=files["model"]))["log_history"][0]["kl"] > 1e-2
    assert run(flags(ref_model=files["teacher_model"]))["log_history"][0]["kl"] > 1e-2


def test_a_run_from_an_adapter_resumes_with_the_reference_adapter_alone(flags):
    adapter = run(flags(learning_rate=0.1, lora_rank=2))["last_model_checkpoint"]
    given = flags(ref_adapters=adapter, max_steps=4, save_steps=2)
    unbroken = run(given | {"adapters": adapter})
    resumed = run(given | {"resume_from_checkpoint": Path(unbroken["last_model_checkpoint"]).with_name("checkpoint-2")})
    assert untimed(resumed) == untimed(unbroken)


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
def test_a_run_that_breaks_saves_its_last_whole_step(flags, tmp_path, noisy_reward, monkeypatch, error):
    def breaking(completions, trainer_state):
        scores = noise(completions)
        if trainer_state.global_step == 3:
            raise error
        return scores

    given = flags(reward_funcs=noisy_reward, max_steps=5, save_steps=2, save_total_limit=1, steps_per_generation=1)
    unbroken, noise = run(given), orms[noisy_reward]
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setitem(orms, noisy_reward, breaking)
        run(given)
    earlier, rescued = sorted(tmp_path.glob("out/v1-*/checkpoint-*"))
    assert (earlier.name, rescued.name) == ("checkpoint-2", "checkpoint-3")
    resumed = run(given | {"resume_from_checkpoint": rescued})
    assert_same(weights(resumed["last_model_checkpoint"]), weights(unbroken["last_model_checkpoint"]), 0)


def test_a_checkpoint_that_cannot_be_continued_is_refused(flags, files, tmp_path):
    given = flags(tuner_type="full")
    checkpoint = Path(run(given)["last_model_checkpoint"])
    newer, cut = (Path(shutil.copytree(checkpoint, tmp_path / name)) for name in ("newer", "cut"))
    manifest = json.loads((newer / "swift_checkpoint.json").read_text())
    assert manifest["format_version"] == 2
    (newer / "swift_checkpoint.json").write_text(json.dumps(manifest | {"format_version": 3}))
    assert not is_format1_run(checkpoint)
    (cut / "optimizer.pt").write_bytes(b"short")
    for change, message in [
        ({"model": checkpoint}, "other frozen weights"),
        ({"dataset": files["dataset"] + "#5"}, "other training rows"),
        ({"dataset": tiny.write_jsonl(tmp_path / "same_size.jsonl", tiny.rows()[::-1])}, "other training rows"),
        ({"data_seed": 1}, "other row order"),
        ({"tuner_type": "lora"}, "other trained weights"),
        ({"resume_from_checkpoint": checkpoint.parent}, "Did you mean .*checkpoint-2"),
        ({"resume_from_checkpoint": newer}, "newer swift-rlhf"),
        ({"resume_from_checkpoint": cut}, "cut short"),
        (
            {"resume_from_checkpoint": run(given | {"save_only_model": True})["last_model_checkpoint"]},
            "save_only_model",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            run(given | {"resume_from_checkpoint": checkpoint} | change)


def test_a_failed_save_leaves_no_checkpoint_and_keeps_the_last(flags, tmp_path, monkeypatch):
    save = Replicated.save_model

    def fill_the_disk(self, folder, **options):
        save(self, folder, **options)
        assert not (folder.parent / "checkpoint-2").exists()
        if "checkpoint-2" in folder.name:
            raise OSError("No space left on device")

    monkeypatch.setattr(Replicated, "save_model", fill_the_disk)
    with pytest.raises(UserError, match=r"Cannot write .*checkpoint-2.*No space"):
        run(flags(save_steps=1, save_total_limit=1, add_version=False))
    assert [path.name for path in (tmp_path / "out").iterdir() if path.is_dir()] == ["checkpoint-1"]


def test_rotation_keeps_the_best_and_the_newest(flags, files, monkeypatch):
    def peak_at_two(completions, trainer_state):
        return [-abs(trainer_state.global_step - 2)] * len(completions)

    monkeypatch.setitem(orms, "peak", peak_at_two)
    result = run(
        flags(reward_funcs="peak", val_dataset=files["dataset"], max_steps=5, save_steps=1, save_total_limit=2)
    )
    best = Path(result["best_model_checkpoint"])
    assert best.name == "checkpoint-2"
    assert sorted(path.name for path in best.parent.glob("*checkpoint*")) == ["checkpoint-2", "checkpoint-5"]


def test_a_registered_callback_is_called_and_can_stop_the_run(flags, monkeypatch):
    events = []

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            events.append((state.global_step, self.trainer.state is state))
            control.should_training_stop = state.global_step == 2

    monkeypatch.setitem(callbacks_map, "stop", Stop)
    assert run(flags(callbacks="stop", max_steps=9))["last_model_checkpoint"].endswith("checkpoint-2")
    assert events == [(1, True), (2, True)]


@pytest.mark.parametrize(
    ("rlhf_type", "change", "message"),
    [
        ("grpo", {"dataset": "missing.jsonl"}, "no dataset file missing.jsonl"),
        ("grpo", {"dataset": "prompts.jsonl", "reward_funcs": "accuracy"}, "MathAccuracy needs the column solution"),
        ("grpo", {"reward_funcs": "acuracy"}, "Did you mean accuracy?"),
        ("grpo", {"external_plugins": "missing.py"}, "missing.py is not a Python file"),
        ("grpo", {"callbacks": "nobody"}, "--callbacks nobody is unknown"),
        ("grpo", {"max_length": 3, "truncation_strategy": "delete"}, "Every training row is too long"),
        ("grpo", {"metric_for_best_model": "loss"}, "--metric_for_best_model loss is not measured"),
        ("grpo", {"adapters": "nowhere"}, "nowhere is not a LoRA folder"),
        ("grpo", {"resume_from_checkpoint": "nowhere"}, "has no swift_checkpoint.json"),
        ("grpo", {"output_dir": "prompts.jsonl/out"}, "cannot be written"),
        ("grpo", {"model": "./nowhere"}, "Cannot load ./nowhere"),
        ("grpo", {"reward_funcs": None}, "nothing to learn from"),
        ("grpo", {"reward_weights": 1, "reward_funcs": "soft_overlong"}, "needs a --soft_cache_length below 6"),
        ("grpo", {"reward_model": "permuted"}, "Give --reward_model_plugin genrm"),
        ("grpo", {"reward_model": "permuted", "reward_model_plugin": "genrm", "reward_weights": 1}, "each of the 2"),
        ("grpo", {"num_generations": 1}, "at least 2"),
        ("grpo", {"sdar_loss_coef": 0.1}, "--sdar_loss_coef needs a teacher"),
        ("grpo", {"loss_type": "fipo", "dataset": "hinted.jsonl"}, "gives each token its own"),
        ("grpo", {"reward_funcs": None, "dataset": "hinted.jsonl", "dynamic_sample": True}, "works on rewards"),
        ("grpo", {"chord_sft_dataset": "prompts.jsonl", "chord_mu_peak": 1}, "line 1 has no response"),
        ("grpo", {"chord_sft_dataset": "prompts.jsonl"}, "needs --chord_mu_peak"),
        ("grpo", {"teacher_model": "permuted"}, "another vocabulary"),
        ("grpo", {"ref_model": "permuted"}, "another vocabulary"),
        ("grpo", {"reward_funcs": None, "dataset": "hinted.jsonl", "teacher_kl_coef": 0}, "nothing to learn from"),
        ("grpo", {"dataset": "hinted.jsonl", "num_generations": 1, "kl_in_reward": True}, "would cancel out"),
        ("gkd", {"teacher_model": None}, "GKD needs --teacher_model"),
        ("gkd", {"dataset": "prompts.jsonl"}, "prompts.jsonl, line 1 has no response"),
        ("gkd", {"teacher_model": "permuted"}, "another vocabulary"),
    ],
)
def test_bad_input_is_explained_before_weights_load(flags, tmp_path, monkeypatch, capsys, rlhf_type, change, message):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"query": "Hi"}])
    tiny.write_jsonl(tmp_path / "hinted.jsonl", [{"query": "Hi", "teacher_prompt": "Say hi"}])
    tiny.tokenizer(reverse=True).save_pretrained(tiny.save("permuted"))
    monkeypatch.setattr(models, "load_model", lambda *args, **options: pytest.fail("weights were loaded"))
    assert main(["rlhf", *words(flags(rlhf_type, **change))]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_python_call_cannot_start_processes(flags, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    with pytest.raises(UserError, match="Start a Python script with torchrun"):
        run(flags())


def test_a_failed_evaluation_does_not_cost_the_checkpoint(flags, files, tmp_path, monkeypatch):
    monkeypatch.setitem(orms, "fragile", lambda prompt_id: [1 / (not name.startswith("eval")) for name in prompt_id])
    with pytest.raises(ZeroDivisionError):
        run(flags(reward_funcs="fragile", val_dataset=files["dataset"]))
    assert list(tmp_path.glob("out/*/checkpoint-2"))


def test_adapters_that_do_not_fit_are_explained(flags, files):
    adapter = run(flags())["last_model_checkpoint"]
    for change in [
        {"model": files["teacher_model"], "adapters": adapter},
        {"target_modules": "mlp"},
        {"target_regex": "("},
        {"target_modules": ["q_proj", "qproj"]},
    ]:
        with pytest.raises(UserError, match="does not fit the model"):
            run(flags(**change))


def test_settings_that_find_nothing_to_act_on_are_reported(flags, log):
    run(flags(eval_steps=1, columns={"nope": "other"}))
    assert "there is no validation data" in log.text and "--columns renames 'nope'" in log.text


def test_the_progress_bar_shows_the_reward_and_the_time_left(flags, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "200")
    reward = run(flags())["log_history"][-1]["reward"]
    shown = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", capsys.readouterr().err)
    assert re.search(rf"━ 2/2 [0-9:]+ < [0-9:]+ reward {reward:.4g}", shown)
