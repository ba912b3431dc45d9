"""No file, row or column of a dataset is lost or misread."""

import bz2
import gzip
import json
import lzma

import datasets
import pandas as pd
import pytest
import tiny

from swift import load_dataset
from swift.dataset import DatasetMeta, ResponsePreprocessor, register_dataset, registry
from swift.dataset.forms import preference_dialogues
from swift.dataset.row_sets import as_rows
from swift.utils import UserError

USER = {"role": "user", "content": "q"}


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})


def write_files(directory, *names):
    """Each file has one row, whose prompt is the file's name."""
    for name in names:
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        record = {"query": name, "solution": "007"}
        if name.endswith(".parquet"):
            pd.DataFrame([record]).to_parquet(path)
        else:
            content = (f"query,solution\n{name},007\n" if ".csv" in name else json.dumps(record)).encode()
            codec = {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(path.suffix)
            path.write_bytes(codec.compress(content) if codec else content)
    return str(directory)


def load_prompts(name, **options):
    return [row["messages"][0]["content"] for row in load_dataset(str(name), **options)[0]]


def get_contents(messages):
    return [message["content"] for message in messages]


@pytest.mark.parametrize(
    ("included", "excluded"),
    [
        (["train.jsonl", "algebra.jsonl", "more.csv"], ["test.jsonl", "val-1.csv", "LICENSE.txt", "README.md"]),
        (["a.jsonl", "b/latest.parquet", "c.csv.gz", "d.ndjson"], ["dev/a.jsonl", ".cache/a.json"]),
        (["train.parquet", "more.parquet"], ["output/args.json", "output/completions.jsonl"]),
        (["algebra.jsonl"], ["Test.jsonl"]),
        (["train.csv.gz"], ["validation.csv.gz"]),
        (["train/test_cases.jsonl"], ["test/a.jsonl"]),
        (["a.jsonl"], ["a.png", "b.png"]),
    ],
)
def test_a_directory_is_every_file_outside_the_evaluation_splits(tmp_path, included, excluded):
    rows = list(load_dataset(write_files(tmp_path, *included, *excluded))[0])
    assert sorted((row["query"], row["solution"]) for row in rows) == [(name, "007") for name in sorted(included)]


@pytest.mark.parametrize("name", ["notes.txt", "more.xlsx"])
def test_a_directory_with_a_doubtful_file_is_refused(tmp_path, name):
    with pytest.raises(UserError, match=f"train.jsonl, {name}, of which {name}"):
        load_dataset(write_files(tmp_path, "train.jsonl", name))


def test_an_image_directory_with_metadata_keeps_its_images(tmp_path):
    (tmp_path / "a.png").write_bytes(tiny.image(0))
    tiny.write_jsonl(tmp_path / "metadata.jsonl", [{"file_name": "a.png", "query": "q"}])
    assert load_prompts(tmp_path) == ["<image>q"]


def test_a_dataset_card_selects_the_files(tmp_path):
    (tmp_path / "README.md").write_text("---\nconfigs:\n- {config_name: default, data_files: a.jsonl}\n---\n")
    assert load_prompts(write_files(tmp_path, "a.jsonl", "b.jsonl")) == ["a.jsonl"]


@pytest.mark.parametrize("pattern", ["", "/*"])
def test_a_table_preprocessor_gets_every_file_at_once(tmp_path, pattern):
    def append_row_count(table):
        return table.map(lambda row: {"query": f"{row['solution']} of {len(table)}"})

    path = write_files(tmp_path, "train.csv", "more.jsonl") + pattern
    register_dataset(DatasetMeta(dataset_path=path, dataset_name="mine", preprocess_func=append_row_count))
    assert load_prompts("mine") == ["007 of 2"] * 2


def test_registered_splits_are_read_once_each(tmp_path):
    path = write_files(tmp_path, "data/train-00000-of-00001.jsonl", "data/extra-00000-of-00001.jsonl")
    register_dataset(DatasetMeta(dataset_path=path, split=["train", "extra"]))
    assert len(load_prompts(path)) == 2


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "a.csv.bz2", "a.json.xz", "a.ndjson"])
def test_compressed_files_keep_their_values(tmp_path, name):
    (row,), _ = load_dataset(f"{write_files(tmp_path, name)}/{name}")
    assert row["solution"] == "007"


@pytest.mark.parametrize("content", [b"plain text", gzip.compress(b'{"query": "q"}\n')[:-9]], ids=["plain", "cut"])
def test_a_damaged_archive_is_refused(tmp_path, content):
    (tmp_path / "a.jsonl.gz").write_bytes(content)
    with pytest.raises(UserError, match=r"Cannot decompress .*a\.jsonl\.gz"):
        load_prompts(tmp_path / "a.jsonl.gz")


@pytest.mark.parametrize("streaming", [False, True])
def test_globs(tmp_path, streaming):
    write_files(tmp_path, "b.jsonl", "a.jsonl", "c[1].csv", "sub/d.jsonl")
    assert load_prompts(tmp_path / "*.jsonl", streaming=streaming) == ["a.jsonl", "b.jsonl"]
    assert load_prompts(tmp_path / "**", streaming=streaming) == ["a.jsonl", "b.jsonl", "c[1].csv", "sub/d.jsonl"]
    assert load_prompts(tmp_path / "?.jsonl#1", streaming=streaming, shuffle=False) == ["a.jsonl"]
    assert load_prompts(tmp_path / "c[1].csv", streaming=streaming) == ["c[1].csv"]
    with pytest.raises(UserError, match="No dataset file matches"):
        load_prompts(tmp_path / "*.tsv", streaming=streaming)


@pytest.mark.parametrize("streaming", [False, True])
def test_save_to_disk_directories(tmp_path, streaming):
    splits = {name: datasets.Dataset.from_list([{"query": name}]) for name in ("train", "extra", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "all")
    datasets.DatasetDict(test=splits["test"]).save_to_disk(tmp_path / "one")
    assert load_prompts(tmp_path / "all", streaming=streaming) == ["extra", "train"]
    assert load_prompts(tmp_path / "all" / "test", streaming=streaming) == ["test"]
    with pytest.raises(UserError, match=r"no train split.*test"):
        load_prompts(tmp_path / "one", streaming=streaming)


@pytest.mark.parametrize(
    "rows",
    [
        [['"Stop', "1"], ["go", "2"], ['a nail of 5"', "3"]],
        [["a", '"1'], ["b", '2"']],
        [['"a', "1"], ["b", '2"']],
        [['"Hi" he said', "1"], ['"Bye"', "2"]],
        [["a", "1"], ['"never closed', "2"]],
    ],
)
def test_a_stray_quote_in_a_tsv_is_text(tmp_path, rows):
    (tmp_path / "a.tsv").write_text("".join("\t".join(cells) + "\n" for cells in [["query", "solution"], *rows]))
    assert [[row["query"], row["solution"]] for row in load_dataset(str(tmp_path / "a.tsv"))[0]] == rows


@pytest.mark.parametrize("text", ['query\n"a\nb"\n', 'query\tsolution\nq\t"if a:\n\tb"\n'])
def test_ambiguous_quotes_in_a_tsv_are_refused(tmp_path, text):
    (tmp_path / "a.tsv").write_text(text)
    with pytest.raises(UserError, match="line 3: ambiguous quotes"):
        load_prompts(tmp_path / "a.tsv")


@pytest.mark.parametrize("streaming", [False, True])
def test_over_a_tenth_of_malformed_rows_is_refused(tmp_path, streaming):
    records = [{"query": "q"}] * 18 + [{"other": "q"}] * 2
    assert len(load_prompts(tiny.write_jsonl(tmp_path / "a.jsonl", records), streaming=streaming)) == 18
    with pytest.raises(UserError, match=r"2 of 19 .* are malformed(.|\n)*line 18"):
        load_prompts(tiny.write_jsonl(tmp_path / "b.jsonl", records[1:]), streaming=streaming)


@pytest.mark.parametrize("method", ["to_parquet", "to_csv", "to_json"])
@pytest.mark.parametrize("preprocessor", [None, ResponsePreprocessor()])
def test_columns_can_name_nested_fields(tmp_path, log, method, preprocessor):
    record = {"info": {"Asks": ["p", "q"]}, "reward_model": {"ground_truth": "007", "style": "rule"}}
    path = str(tmp_path / f"a.{method[3:]}")
    getattr(pd.DataFrame([record]), method)(path, **({"orient": "records"} if method == "to_json" else {}))
    register_dataset(DatasetMeta(dataset_path=path, preprocess_func=preprocessor))
    (row,), _ = load_dataset(path, columns={"reward_model.ground_truth": "solution", "info.asks.1": "query"})
    assert (row["messages"][0], row["solution"]) == (USER, "007")
    assert "reward_model" in row and "--columns" not in log.text


def test_a_dotted_column_name_beats_a_nested_field(tmp_path, log):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"query": "q", "a.b": "flat", "a": {"b": "nested"}}])
    assert load_dataset(path, columns={"a.b": "solution", "a.c": "hint"})[0][0]["solution"] == "flat"
    assert "--columns renames 'a.c'" in log.text


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "i", "context": "c", "response": "a", "category": "qa"}, ["i\nc", "a"]),
        ({"instruction": "i", "context": "", "response": "a"}, ["i", "a"]),
        ({"instruction": "i", "input": "x", "context": "c"}, ["i\nx\nc"]),
        ({"question": "q", "context": ["c", "d"]}, ["q\nc\nd"]),
        ({"question": "Given c, why?", "context": "Given c"}, ["Given c, why?"]),
        ({"prompt": "p", "context": "for rewards"}, ["p"]),
    ],
)
def test_a_context_follows_an_instruction_or_a_question(record, expected):
    (row,) = as_rows([record], "rows")
    assert get_contents(row["messages"]) == expected


@pytest.mark.parametrize("role", ["model", "chatgpt", "Bard"])
def test_role_aliases(role):
    messages = [{"role": "developer", "content": "d"}, USER, {"from": role, "value": "a"}]
    plain, merged = as_rows(
        [{"messages": messages}, {"messages": [{"role": "system", "content": "s"}, *messages]}], "rows"
    )
    assert [message["role"] for message in plain["messages"]] == ["system", "user", "assistant"]
    assert get_contents(merged["messages"]) == ["s\n\nd", "q", "a"]


def test_a_prompt_that_ends_in_a_prefill():
    prompt, reply = [USER, {"role": "assistant", "content": "It is"}], [{"role": "assistant", "content": " 4"}]
    records = [
        {"prompt": prompt, "chat_template_kwargs": {"enable_thinking": False}},
        {"prompt": json.dumps(prompt), "completion": json.dumps(reply)},
        {"prompt": prompt, "chosen": reply, "rejected": " 5"},
        {"messages": prompt},
    ]
    bare, completed, pair, dialogue = as_rows(records, "rows")
    assert bare["messages"] == [USER]
    assert bare["chat_template_kwargs"] == {"enable_thinking": False, "response_prefix": "It is"}
    assert get_contents(completed["messages"]) == ["q", "It is 4"]
    assert list(map(get_contents, preference_dialogues(pair))) == [["q", "It is 4"], ["q", "It is 5"]]
    assert dialogue["messages"] == prompt and "chat_template_kwargs" not in dialogue


@pytest.mark.parametrize("form", ["file", "stream", "list", "table"])
def test_the_checksum_depends_on_the_rows_and_not_on_the_path(tmp_path, form):
    def compute_checksum(name, solution):
        records = [{"query": "q", "solution": "1"}, {"query": "r", "solution": solution}]
        if form in ("file", "stream"):
            rows, _ = load_dataset(tiny.write_jsonl(tmp_path / name, records), streaming=form == "stream")
        else:
            rows = as_rows(records if form == "list" else datasets.Dataset.from_list(records), name)
        return rows.compute_checksum()

    assert compute_checksum("a.jsonl", "2") == compute_checksum("b.jsonl", "2") != compute_checksum("a.jsonl", "3")
