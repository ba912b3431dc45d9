"""Every command and example in the docs is run or parsed."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import tiny

from swift import RLHFArguments
from swift.cli.help import COMMANDS, reference_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These have tests of their own, or are what runs the tests.
TESTED_ELSEWHERE = [
    "bash tests/run.sh",
    "bash tests/real_vllm/run.sh",
    "bash tests/run.sh tests/gpu",
    "python examples/images/task.py output/images/discs.jsonl",
    "python examples/turns/game.py output/game/seeds.jsonl",
    "python examples/tutorial.py output/tutorial",
    "python -m swift.cli.help > docs/flags.md",
]


def blocks(language):
    return [text for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def commands(script):
    return [line for line in script.replace("\\\n", " ").splitlines() if line.strip()]


@pytest.mark.parametrize("command", [command for block in blocks("bash") for command in commands(block)])
def test_commands_parse(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    if command == "bash examples/quickstart/run.sh":
        command = commands(Path(command.split()[1]).read_text())[-1].removesuffix('"$@"')
    words = shlex.split(command)
    while re.match(r"[A-Z_]+=", words[0]):
        monkeypatch.setenv(*words.pop(0).split("="))
    if words[0] == "swift":
        monkeypatch.setattr("swift.arguments.model.check_adapter_folder", bool)  # only a run makes the checkpoint
        monkeypatch.setattr("swift.arguments.model._read", lambda file: {"model": "base"})
        monkeypatch.setattr("swift.arguments.server.find_spec", lambda name: True)  # as with vLLM installed
        assert not COMMANDS[words[1]].from_command_line(words[2:]).idle_flags()
    elif words[1].startswith("benchmarks/"):
        monkeypatch.syspath_prepend(ROOT / "benchmarks")
        assert vars(import_module(Path(words[1]).stem).parser().parse_args(words[2:]))
    else:
        assert command in TESTED_ELSEWHERE


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text[:20])
def test_yaml_parses(text, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    (tmp_path / "config.yaml").write_text(text)
    assert not RLHFArguments.from_command_line([str(tmp_path / "config.yaml")]).idle_flags()


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code[:40])
def test_python_runs_on_tiny_models(code, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "maths.jsonl", tiny.rows())
    for size, name in [("135M", "model"), ("360M", "teacher_model")]:
        code = code.replace(f"HuggingFaceTB/SmolLM2-{size}-Instruct", files[name])
    if "orms[" in code:
        code += """
from swift import rlhf_main
rlhf_main(FLAGS.split() + ["--reward_funcs", "ends_with_solution", "--callbacks", "stop_when_solved"])
"""
    flags = f"--rlhf_type grpo --model {files['model']} --dataset maths.jsonl --per_device_train_batch_size 8"
    exec(code, {"FLAGS": f"{flags} --max_steps 2 --max_completion_length 4"})
    assert list(tmp_path.glob("output/**/checkpoint-2"))


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference_page() + "\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(errors="replace"), re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]
