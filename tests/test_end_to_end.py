"""A real model, the installed package, and the project's own commands."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from swift import RLHFArguments, rlhf_main
from swift.pipelines.assembly import build_trainer

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def call(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def pets(tmp_path):
    call(sys.executable, ROOT / "examples/quickstart/task.py", tmp_path / "pets.jsonl")
    return str(tmp_path / "pets.jsonl")


def test_the_quickstart_learns(pets, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    result = rlhf_main(
        ["examples/quickstart/grpo.yaml", "--dataset", pets, "--output_dir", tmp_path, "--max_steps", 20]
    )
    first, *_, evaluation = result["log_history"]
    assert evaluation["eval_reward"] > first["reward"] + 0.3
    assert first["sampler_gap/mean"] < 0.1


@pytest.mark.thorough
def test_the_tutorial_shows_a_gain_at_each_stage(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = "".join(re.findall(r"```bash\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL))
    printed = call("bash", "-ec", script, cwd=tmp_path)
    raw, warm, trained = (list(map(float, row)) for row in re.findall(r"reward +(\S+)  (\S+) to (\S+)", printed))
    assert raw[2] < warm[1] and warm[2] < trained[0]  # each is above the interval of the one before


@pytest.mark.thorough
def test_a_real_vision_model_earns_more_than_guessing_could(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    call(sys.executable, "examples/images/task.py", tmp_path / "discs.jsonl")
    changes = {"dataset": tmp_path / "discs.jsonl", "output_dir": tmp_path, "max_steps": 5, "split_dataset_ratio": 0.02}
    first, *_, evaluation = rlhf_main(["examples/images/grpo.yaml", *(f"--{k}={v}" for k, v in changes.items())])[
        "log_history"
    ]
    assert first["reward"] < 1 / 6 < 0.35 < evaluation["eval_reward"]
    assert first["sampler_gap/mean"] < 0.1


@pytest.mark.thorough
def test_distillation_from_a_real_teacher_lowers_the_held_out_divergence(pets, tmp_path):
    args = RLHFArguments(
        rlhf_type="gkd",
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        teacher_model="HuggingFaceTB/SmolLM2-360M-Instruct",
        dataset=pets,
        split_dataset_ratio=0.1,
        lmbda=1,
        max_completion_length=12,
        learning_rate=5e-4,
        max_steps=8,
        save_strategy="no",
        output_dir=tmp_path,
    )
    trainer = build_trainer(args)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.8 * before


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_trains(flags, tmp_path, source):
    clone, environment = tmp_path / "clone", tmp_path / "environment"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "output", "build", "dist", "*.egg-info"))
    if source == "wheel":
        call(sys.executable, "-m", "build", clone)  # by way of the source archive, so that is tested too
        (package,) = (clone / "dist").glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            call("git", *command, cwd=clone)
        package = f"git+{clone.as_uri()}"
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    call(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-deps", package)
    shutil.rmtree(clone)
    # The dependencies are borrowed from this environment, and come after the package that was just installed.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert str(environment) in call(environment / "bin/python", "-c", "import swift; print(swift)", cwd=tmp_path)
    (tmp_path / "run.json").write_text(json.dumps(flags()))
    call(environment / "bin/swift", "rlhf", "run.json", cwd=tmp_path)
    assert list(tmp_path.glob("out/v0-*/checkpoint-2/adapter_model.safetensors"))


@pytest.mark.thorough
def test_the_gpu_benchmark_needs_no_network(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    options = ["--cases", "tiny", "--trainers", "swift-rlhf", "--steps", "1", "--model_directory", tmp_path]
    output = call(sys.executable, "benchmarks/gpu.py", *options, "--prompts", "1", cwd=ROOT, env=environment)
    assert all(f"| tiny | {name} | swift-rlhf |" in output for name in ("long-prompt", "long-completion"))


@pytest.mark.thorough
def test_the_benchmark_runs_us_beside_a_peer(files, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import compare
    import workloads

    monkeypatch.setattr(workloads, "STUDENT", files["model"])
    gsm8k = tiny.write_jsonl(
        tmp_path / "gsm8k.jsonl", [{"question": f"{n}?", "answer": f"<<1>>#### {n}"} for n in range(80)]
    )
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs/trl").symlink_to(sys.prefix)
    options = f"{gsm8k} --work_dir {tmp_path} --workloads grpo-long --trainers swift-rlhf trl --steps 2 --batch_sizes"
    assert compare.main(options.split()) == 0
    table = capsys.readouterr().out
    assert "| grpo-long | swift-rlhf | 2 |" in table and "| grpo-long | trl | 2 |" in table
    assert tiny.read_jsonl(tmp_path / "grpo-long.jsonl")[0]["messages"][1]["content"].count("Problem:") == 6
