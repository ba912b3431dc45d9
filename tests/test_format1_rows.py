"""A run of checkpoint format 1 keeps the rows that it trained on."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from format1_inputs import COLUMNS, FILES, build_dialogue, build_message, summarise_rows, write_inputs

from swift import SftConfig, SftTrainer, get_template, load_dataset, rlhf_main
from swift.dataset import registry
from swift.dataset.forms import preference_dialogues
from swift.rl_core.data import OnPolicySample
from swift.rollout.prompts import PromptEncoder
from swift.trainers.checkpoint import MANIFEST_FILE
from swift.utils import UserError

# The summaries of the training and validation rows, as commit be025d0 computed them.
EXPECTED = {
    "context.jsonl": [(15, 2197619552), (5, 977844968)],
    "roles.jsonl": [(12, 1672398837), (3, 2234430738)],
    "prefill.jsonl": [(15, 306762), (5, 2281084315)],
    "written_completion.jsonl": [(15, 506432632), (5, 1623497231)],
    "malformed.jsonl": [(10, 2218198614), (3, 1839186742)],
    "duplicates.jsonl": [(15, 2362068580), (5, 3758331299)],
    "nested.jsonl": [(15, 2269306542), (5, 2562219773)],
    "quotes.tsv": [(16, 3022580307), (5, 2174937701)],
    "ambiguous.tsv": [(16, 846292678), (5, 1950867033)],
    "omitted": [(15, 2764658442), (5, 3008721988)],
    "notes": [(15, 1010099974), (5, 826428434)],
    "compressed": [(15, 1963044216), (5, 1898669067)],
    "preprocessed_roles": [(12, 2934429389), (3, 93997672)],
    "preprocessed_table": [(15, 1301204158), (5, 771365535)],
}


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))
    write_inputs()


def summarise_split(names, **options):
    return list(map(summarise_rows, load_dataset(names, split_dataset_ratio=0.25, **options)))


@pytest.mark.parametrize("name", EXPECTED)
def test_the_rows_are_those_of_format_1(name):
    assert summarise_split(name, columns=COLUMNS.get(name), as_format1=True) == EXPECTED[name]


def test_the_streamed_rows_are_those_of_format_1():
    actual = summarise_split(["malformed.jsonl#20", "duplicates.jsonl#20"], streaming=True, as_format1=True)
    assert actual == [(25, 95933285), (8, 2176992124)]


def test_a_registered_preprocessor_is_not_modified():
    assert [len(load_dataset("preprocessed_roles", as_format1=value)[0]) for value in (True, False)] == [15, 20]


def test_a_rejected_reply_has_the_roles_of_format_1():
    record = {"query": "q", "response": "a", "rejected_response": [build_message("model", "b")]}
    (row,), _ = load_dataset(tiny.write_jsonl(Path("pairs.jsonl"), [record]), as_format1=True)
    with pytest.raises(UserError, match="the role 'model'"):
        preference_dialogues(row)


@pytest.mark.parametrize("name", ["malformed.jsonl", "ambiguous.tsv", "notes"])
def test_rejecting_input_that_format_1_accepted_names_the_keyword(name):
    with pytest.raises(UserError, match="as_format1=True"):
        load_dataset(name)


def test_the_command_resumes_with_the_rows_of_format_1():
    """Format 1 ignored the added `context` column and dropped the added rows, so its rows are unchanged."""
    shutil.copytree(Path(__file__).with_name("fixtures") / "format1", ".", dirs_exist_ok=True)
    records = [
        {"question": question["content"], "response": reply["content"], "context": "c", "solution": row["solution"]}
        for row in tiny.read_jsonl(Path("rows.jsonl"))
        for question, reply in [row["messages"]]
    ]
    tiny.write_jsonl(Path("rows.jsonl"), records + [build_dialogue(0)] * 4)
    expected = tiny.read_jsonl(Path("run/logging.jsonl"))[-1]["log_history"]
    actual = rlhf_main(["run.yaml", "--resume_from_checkpoint", "true"])["log_history"]
    tiny.assert_same(*([line["loss"] for line in history if "loss" in line] for history in (actual, expected)))


def build_trainer(rows, **options):
    args = SftConfig(output_dir="run", add_version=False, use_cpu=True, report_to="none", save_steps=1, **options)
    return SftTrainer(tiny.model(), args=args, train_dataset=rows, template=get_template(tiny.tokenizer()))


@pytest.fixture
def format1_checkpoint():
    """Trained on the rows of format 1, and without the keys that format 2 added."""
    build_trainer(load_dataset("context.jsonl", as_format1=True)[0], max_steps=1).train()
    path = Path("run/checkpoint-1", MANIFEST_FILE)
    manifest = json.loads(path.read_text())
    del manifest["progress"]["is_format1_run"], manifest["progress"]["identity"]["checksum"]
    path.write_text(json.dumps(manifest | {"format_version": 1}))
    return str(path.parent)


def test_a_python_trainer_is_refused_without_the_keyword(format1_checkpoint):
    rows, _ = load_dataset("context.jsonl")
    with pytest.raises(UserError, match=r"other training rows.*as_format1=True"):
        build_trainer(rows, max_steps=2, resume_from_checkpoint=format1_checkpoint)
    with pytest.raises(UserError, match=r"other training rows.*as_format1=True"):
        build_trainer(rows, max_steps=2).train(format1_checkpoint)


def test_a_python_trainer_resumes_with_the_keyword_or_with_records(format1_checkpoint):
    records = list(map(json.loads, FILES["context.jsonl"].splitlines()))
    for rows in (load_dataset("context.jsonl", as_format1=True)[0], records):
        trainer = build_trainer(rows, max_steps=2, resume_from_checkpoint=format1_checkpoint)
        assert trainer.train()["global_step"] == 2
        shutil.rmtree("run/checkpoint-2")


def test_left_truncation_removes_the_first_tokens():
    path = tiny.write_jsonl(Path("long.jsonl"), [{"query": "long " * 40, "response": "a"}])
    (row,), _ = load_dataset(path, as_format1=True)
    template = get_template(tiny.tokenizer())
    whole, cut = (
        PromptEncoder(replace(template, max_length=limit), OnPolicySample, "left", 0, None).group(row, "", 1, True)[0]
        for limit in (None, 50)
    )
    assert cut.prompt_token_ids == whole.prompt_token_ids[len(cut.response_token_ids) - 50 :]
