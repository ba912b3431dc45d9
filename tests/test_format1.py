"""A run directory of format 1 resumes as the release that wrote it went on."""

import shutil
from pathlib import Path

import pytest
import tiny

from swift import rlhf_main
from swift.trainers.checkpoint import is_format1_run, read_progress

COMPARED_METRICS = ("loss", "kl", "reward", "grad_norm", "eval_reward")


@pytest.fixture
def format1_directory(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("fixtures") / "format1", tmp_path / "format1")
    monkeypatch.chdir(tmp_path / "format1")


def select_metrics(lines):
    return [{name: line[name] for name in COMPARED_METRICS if name in line} for line in lines]


@pytest.mark.parametrize("checkpoint", ["run/checkpoint-1", "true"])
def test_it_resumes_with_its_pending_samples_its_reference_and_its_split(format1_directory, checkpoint):
    expected = tiny.read_jsonl(Path("run/logging.jsonl"))[-1]["log_history"]
    assert read_progress(Path("run/checkpoint-1"))["pending"]
    actual = rlhf_main(["run.yaml", "--resume_from_checkpoint", checkpoint])["log_history"]
    tiny.assert_same(select_metrics(actual), select_metrics(expected))


def test_the_resumed_run_resumes_again_as_it_was(format1_directory):
    expected = tiny.read_jsonl(Path("run/logging.jsonl"))[-1]["log_history"]
    rlhf_main(["run.yaml", "--resume_from_checkpoint", "run/checkpoint-1"])
    for step in (3, 4):
        shutil.rmtree(f"run/checkpoint-{step}")
    actual = rlhf_main(["run.yaml", "--resume_from_checkpoint", "run/checkpoint-2"])["log_history"]
    assert all(is_format1_run(Path(f"run/checkpoint-{step}")) for step in (1, 2, 4))
    tiny.assert_same(select_metrics(actual), select_metrics(expected))
