"""Each example runs for a step, with tiny models and local rows in place of the hub's."""

import asyncio
import runpy
from pathlib import Path

import datasets
import pytest
import tiny
import yaml
from trl.chat_template_utils import qwen2_5_chat_template

from swift import rlhf_main
from swift.dataset import sources

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_recipes(path, files, tmp_path, monkeypatch, log):
    table = datasets.Dataset.from_list([{"problem": f"{n} + 1?", "solution": rf"\boxed{{{n + 1}}}"} for n in range(9)])
    monkeypatch.setattr(sources, "read_hub", lambda *args, **options: table)
    monkeypatch.chdir(ROOT)
    given = yaml.safe_load(path.read_text())
    changes = {"model": files["model"], "output_dir": tmp_path, "max_steps": 1, "max_completion_length": 8}
    if "teacher_model" in given:
        changes["teacher_model"] = files["model" if given["teacher_model"] == given["model"] else "teacher_model"]
    if "tools" in given:  # with the chat template that the recipe's own model has
        changes["model"] = tiny.save(tmp_path / "model", max_position_embeddings=2048)
        (tmp_path / "model" / "chat_template.jinja").write_text(qwen2_5_chat_template)
    if "soft_cache_length" in given:
        changes["soft_cache_length"] = 4
    assert rlhf_main([path, *(f"--{name}={value}" for name, value in changes.items())])["global_step"] == 1
    assert [line for line in log.messages if "no effect" in line] == [
        "--num_train_epochs has no effect. --max_steps replaces it."
    ]


def test_the_plugins_rewards():
    plugin = runpy.run_path(ROOT / "examples/plugin.py")
    assert plugin["LastNumber"]()(["3, so 1,200.", "7", "7"], solution=["#### 1200", "8", "none"]) == [1, 0, None]
    assert plugin["finished"]([True, False]) == [0, 1]


def test_the_calculator():
    assert runpy.run_path(ROOT / "examples/turns/calculator.py")["calculate"](7, "/", 2) == "3.5"


def test_the_game(files, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("sys.argv", ["game.py", str(tmp_path / "seeds.jsonl")])
    game = runpy.run_path("examples/turns/game.py", run_name="__main__")["Cups"]({"seed": 0})
    asyncio.run(game.reset(None))
    assert asyncio.run(game.step([{"content": f"The {game.cup}."}]))[1:3] == (0.5, False)
    changes = {"model": files["model"], "dataset": tmp_path / "seeds.jsonl", "output_dir": tmp_path, "max_steps": 1}
    result = rlhf_main(["examples/turns/game.yaml", *(f"--{name}={value}" for name, value in changes.items())])
    assert result["log_history"][0]["num_turns"] == 1


def test_the_script(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/train.py")["main"](files["model"], "1")
    assert list(tmp_path.glob("output/*/checkpoint-1"))
