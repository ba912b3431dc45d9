"""Registered, large and streamed datasets."""

import json
import sys
from itertools import islice, product
from types import SimpleNamespace

import datasets
import pandas as pd
import pytest
import tiny

from swift import RLHFArguments, load_dataset, rlhf_main
from swift.dataset import (
    AlpacaPreprocessor,
    DatasetMeta,
    MessagesPreprocessor,
    ResponsePreprocessor,
    RowPreprocessor,
    SubsetDataset,
    register_dataset,
    registry,
    row_sets,
)
from swift.dataset.row_sets import RowStream, as_rows
from swift.dataset.sources import find_sources
from swift.utils import UserError


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))


def texts(rows):
    return [[message["content"] for message in row["messages"]] for row in rows]


def numbers(tmp_path, count, name="a.jsonl"):
    return tiny.write_jsonl(tmp_path / name, [{"query": f"{name[0]}{n}"} for n in range(count)])


class Polite(ResponsePreprocessor):
    def preprocess(self, row):
        return super().preprocess({"query": f"Please: {row['query']}", "response": row["response"]})


class Splitting(RowPreprocessor):
    def preprocess(self, row):
        return [{"query": word} for word in row["words"].split()] or None


class Terse(AlpacaPreprocessor):
    def preprocess(self, row):
        del row["system"]
        return super().preprocess(row | {"output": row["output"][0]})


class Filtering(ResponsePreprocessor):
    def prepare_dataset(self, dataset):
        return dataset.filter(lambda row: row["keep"])


class Wrapping(Polite):
    def __call__(self, dataset, **kwargs):
        return super().__call__(dataset.select([1]), **kwargs)


def shouting(table):
    return table.map(lambda row: {"query": row["query"].upper()})


@pytest.mark.parametrize(
    ("function", "records", "expected"),
    [
        (Polite(columns={"ask": "question"}), [{"ask": "q", "answer": "a"}], [["Please: q", "a"]]),
        (Splitting(), [{"words": "a b " * 5}, {"words": ""}, {"words": 3}], [["a"], ["b"]] * 5),
        (AlpacaPreprocessor(), [{"instruction": "i", "input": "x", "output": "o"}], [["i\nx", "o"]]),
        (MessagesPreprocessor(columns={"talk": "messages"}), [{"talk": [{"human": "q"}]}], [["q"]]),
        (Terse(), [{"instruction": "i", "input": "", "output": "long", "system_prompt": "s"}], [["i", "l"]]),
    ],
)
@pytest.mark.parametrize("streaming", [False, True])
def test_preprocessors(tmp_path, function, records, expected, streaming, log):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", records)
    register_dataset(DatasetMeta(dataset_path=path, preprocess_func=function))
    rows = list(load_dataset(path, streaming=streaming)[0])
    assert texts(rows) == expected
    assert not isinstance(function, Polite) or rows[0]["answer"] == "a"
    if isinstance(function, Splitting):
        assert "line 3: Splitting raised AttributeError" in log.text and "left out 1 rows" in log.text


@pytest.mark.parametrize(
    ("function", "expected"),
    [(shouting, [["Q", "a"], ["R", "b"]]), (Filtering(), [["q", "a"]]), (Wrapping(), [["Please: r", "b"]])],
)
def test_preprocessing_of_a_whole_table(tmp_path, function, expected):
    records = [{"query": "q", "response": "a", "keep": True}, {"query": "r", "response": "b", "keep": False}]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", records)
    register_dataset(DatasetMeta(dataset_path=path, preprocess_func=function))
    assert texts(load_dataset(path, num_proc=1)[0]) == expected
    with pytest.raises(UserError, match="cannot stream"):
        load_dataset(path, streaming=True)
    tiny.write_jsonl(tmp_path / "a.jsonl", [*records, {"keep": "yes"}])
    with pytest.raises(UserError, match="one type"):
        load_dataset(path)


def test_names_and_subsets_of_a_registered_dataset(tmp_path):
    (tmp_path / "a.csv").write_text("My export\nask,answer\nq,007\n")
    subsets = [SubsetDataset("plain"), SubsetDataset("polite", preprocess_func=Polite(columns={"ask": "query"}))]
    plain = ResponsePreprocessor(columns={"ask": "query"})
    meta = DatasetMeta(
        dataset_path=str(tmp_path / "a.csv"), dataset_name="mine", subsets=subsets, preprocess_func=plain
    )
    register_dataset(meta)
    register_dataset(meta)
    assert texts(load_dataset("mine:polite#2")[0]) == [["Please: q", "007"]] * 2
    assert texts(load_dataset("mine:all")[0]) == [["q", "007"], ["Please: q", "007"]]
    with pytest.raises(UserError, match="has the subsets plain, polite"):
        load_dataset("mine")
    with pytest.raises(UserError, match="exist_ok"):
        register_dataset(DatasetMeta(dataset_path="other.jsonl", dataset_name="mine"))


@pytest.mark.parametrize("name", ["modelscope/gsm8k", "openai/gsm8k"])
def test_either_hubs_id_leads_to_the_chosen_hub(name, monkeypatch):
    def place(name, use_hf=None):
        (source,) = find_sources(name, [], {}, False, use_hf)
        return source.location, source.subset

    assert place(name) == place(f"hf::{name}", use_hf=False) == ("hf::openai/gsm8k", "main")
    assert place(f"ms::{name}") == place(name, use_hf=False) == ("ms::modelscope/gsm8k", "main")
    monkeypatch.setenv("USE_HF", "0")
    assert place(name) == ("ms::modelscope/gsm8k", "main")


def test_modelscope_is_asked_for_a_download(flags, files, tmp_path, monkeypatch):
    """The hub cannot be reached from a test, so its download function is replaced."""
    (tmp_path / "data").mkdir()
    tiny.write_jsonl(tmp_path / "data" / "train.jsonl", tiny.rows())
    folders = {("org/model", "model"): files["model"], ("org/data", "dataset"): str(tmp_path / "data")}
    hub = SimpleNamespace(snapshot_download=lambda name, revision, repo_type: folders[name, repo_type])
    given = flags(model="org/model", dataset="org/data", use_hf=False)
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(UserError, match=r"Install swift-rlhf\[modelscope\]"):
        rlhf_main(RLHFArguments(**given))
    monkeypatch.setitem(sys.modules, "modelscope", hub)
    assert rlhf_main(RLHFArguments(**given))["global_step"] == 2
    with pytest.raises(UserError, match="Cannot download the dataset org/none from ModelScope"):
        load_dataset("ms::org/none")


def test_the_built_in_preprocessors_on_downloaded_folders(tmp_path):
    def load(name, record, subset=""):
        (tmp_path / name).mkdir(exist_ok=True)
        tiny.write_jsonl(tmp_path / name / "train.jsonl", [record])
        return load_dataset(f"{tmp_path / name}{subset}")[0][0]

    row = load("Countdown-Tasks-3to4", {"nums": [3, 4, 5], "target": 17})
    assert (row["nums"], row["target"], len(row["messages"])) == ([3, 4, 5], 17, 1)
    assert "equals 17 from the numbers [3, 4, 5]" in row["messages"][0]["content"]
    row = load("clevr_cogen_a_train", {"problem": "How many?", "solution": "<answer> 3 </answer>"})
    assert row["messages"][0]["content"].startswith("How many? Reason") and row["solution"] == "<answer> 3 </answer>"
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "neg", "arguments": {}}]
    record = {"query": "q", "answers": json.dumps(calls), "tools": '[{"name": "add"}]'}
    assert [
        call["function"] for call in load("xlam-function-calling-60k", record)["messages"][1]["tool_calls"]
    ] == calls
    row = load("xlam-function-calling-60k", record, ":grpo")
    assert (row["solution"], row["tools"]) == ('Action: add\nAction Input: {"a": 1}', [{"name": "add"}])


def test_lists_that_were_written_to_a_csv_and_lines_of_text(tmp_path):
    dialogue = [{"role": "system", "content": "} {"}, {"role": "user", "content": "it's"}]
    for column, table in product(("messages", "prompt"), (pd.DataFrame, datasets.Dataset.from_dict)):
        table({column: [dialogue]}).to_csv(tmp_path / "a.csv")
        assert load_dataset(str(tmp_path / "a.csv"))[0][0]["messages"] == dialogue
    (tmp_path / "a.txt").write_bytes("\ufeffone\r\n\r\ntwo".encode())
    assert texts(load_dataset(str(tmp_path / "a.txt"))[0]) == [["one"], ["two"]]


@pytest.mark.parametrize("depth", [101, 600])
def test_deep_nesting_is_a_malformed_row(tmp_path, depth):
    (tmp_path / "a.jsonl").write_text('{"query": "q", "x": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(UserError, match=r"line 1: it is nested"):
        load_dataset(str(tmp_path / "a.jsonl"))


def test_rows_beyond_the_sample_are_checked_when_drawn(flags, tmp_path, log, capsys):
    records = [{"query": "q"}] * (2 * row_sets.CHECKED_ROWS)
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [records[0], {"nothing": 1}, *records])
    given = flags(dataset=path, dataset_shuffle=False)
    assert rlhf_main(RLHFArguments(**given))["log_history"][0]["malformed_rows"] == 1
    assert "Dropped" not in log.text and "a.jsonl, line 2: exactly one" in log.text
    rlhf_main(RLHFArguments(**given, dry_run=True))
    assert f"{len(records) + 1} usable, 1 malformed" in capsys.readouterr().out
    with pytest.raises(UserError, match="line 2"):
        load_dataset(path, strict=True)


def test_a_small_dataset_is_in_the_sample_beside_a_large_one(tmp_path):
    rows, _ = load_dataset([numbers(tmp_path, 99), numbers(tmp_path, 1, "b.jsonl"), numbers(tmp_path, 99, "c.jsonl")])
    assert ["b0"] in texts(rows.sample(2))


def test_a_stream_is_read_only_as_far_as_it_is_used(tmp_path):
    path = numbers(tmp_path, 2 * row_sets.CHECKED_ROWS)
    with open(path, "a") as file:
        file.write("{broken")
    rows, _ = load_dataset([path, numbers(tmp_path, 1, "b.jsonl")], streaming=True)
    assert texts(islice(rows, 4)) == [["a0"], ["b0"], ["a1"], ["a2"]]
    train, validation = load_dataset(f"{path}#5", streaming=True, split_dataset_ratio=0.4)
    assert (texts(validation), texts(train)) == ([["a0"], ["a1"]], [["a2"], ["a3"], ["a4"]])
    with pytest.raises(UserError, match="A stream has no size"):
        load_dataset(path, streaming=True, split_dataset_ratio=0.1)


@pytest.mark.parametrize("streaming", [False, True])
def test_each_epoch_has_every_row_and_a_stream_can_start_anywhere(streaming, monkeypatch):
    monkeypatch.setattr(row_sets, "SHUFFLE_BUFFER_ROWS", 4)
    table = datasets.Dataset.from_list(tiny.rows())
    stream = RowStream(as_rows(table.to_iterable_dataset() if streaming else table, "rows"), seed=0, shuffle=True)
    drawn = [int(next(stream)["solution"]) for _ in range(30)]
    assert sorted(drawn[:12]) == sorted(drawn[12:24]) == list(range(0, 24, 2)) and drawn[:12] != drawn[12:24]
    stream.seek(17)
    assert [int(next(stream)["solution"]) for _ in range(13)] == drawn[17:]


def test_a_plugin_can_define_schedulers_and_environments_beside_its_rewards(flags, tmp_path):
    (tmp_path / "mixed.py").write_text("""
from swift.infer_engine import InferRequest, RequestConfig, TransformersEngine
from swift.infer_engine.protocol import ChatCompletionResponse, RolloutInferRequest, RolloutOutput
from swift.rewards import ORM, AsyncORM, MultiTurnScheduler, multi_turns, orms, rm_plugins
from swift.rewards.rm_plugin import DefaultRMPlugin
from swift.rollout.gym_env import Env, envs
from swift.template import Messages, Template
from swift.utils import get_logger, to_device

class Retry(MultiTurnScheduler): ...
class Game(Env): ...
class Length(ORM):
    def __init__(self): ...
    def __call__(self, completions, **kwargs):
        return [len(text) for text in completions]

multi_turns["retry"], envs["game"], orms["length"] = Retry, Game, Length
""")
    given = flags(external_plugins=tmp_path / "mixed.py", reward_funcs="length")
    assert rlhf_main(RLHFArguments(**given))["log_history"][0]["reward"] > 0
