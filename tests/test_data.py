"""Files to rows, and rows to token ids."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

from swift import get_template, load_dataset
from swift.dataset.row_sets import RowStream, as_rows
from swift.dataset.sources import parse_name
from swift.rl_core.data import GKDSample
from swift.rollout.prompts import PromptEncoder
from swift.utils import UserError

RECORDS = [{"question": 'Two, "lines"\nhere; é\u2028', "solution": "007"}, {"question": "When?", "solution": "3.10"}]
PAIR = [("user", "q"), ("assistant", "a")]


def as_csv(records, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([records[0], *(record.values() for record in records)])
    return text.getvalue()


def contents(rows):
    return [{"question": row["messages"][0]["content"], "solution": row["solution"]} for row in rows]


JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED_FILES = {
    "clean.jsonl": JSONL,
    "windows.JSONL": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "list.json": json.dumps(RECORDS, indent=2),
    "lines.json": JSONL,
    "list.jsonl": json.dumps(RECORDS),
    "spaced.csv": as_csv(RECORDS).replace(",solution", ", solution").replace(",007", ", 007"),
    "clean.csv": as_csv(RECORDS),
    "semicolons.csv": "\ufeffMy export;\r\n\r\n" + as_csv(RECORDS, ";") + ";\r\n",
    "case.csv": as_csv(RECORDS).replace("question,solution", "Question, SOLUTION"),
    "tabs.tsv": as_csv(RECORDS, "\t"),
}


@pytest.mark.parametrize("name", SAVED_FILES)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED_FILES[name].encode())
    assert contents(load_dataset(str(tmp_path / name))[0]) == RECORDS


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.text('ab ,;|\t\n"é', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t|"))
def test_any_cells_survive_a_csv(tmp_path_factory, cells, separator):
    records, path = [{"question": cell, "solution": cell} for cell in cells], tmp_path_factory.getbasetemp() / "a.csv"
    path.write_bytes(as_csv(records, separator).encode())
    assert contents(load_dataset(str(path))[0]) == records


def test_parquet_and_folders_with_subsets(tmp_path):
    """A folder goes through the same call as a hub id."""
    card = "---\nconfigs:\n"
    for subset, record in zip("ab", RECORDS, strict=True):
        pq.write_table(pa.Table.from_pylist([record]), tmp_path / f"{subset}.parquet")
        card += f"- {{config_name: {subset}, data_files: {subset}.parquet}}\n"
    (tmp_path / "README.md").write_text(card + "---\n")
    assert contents(load_dataset([str(tmp_path / "a.parquet"), f"{tmp_path}:b"])[0]) == RECORDS
    assert contents(load_dataset(f"{tmp_path}:a/b")[0]) == RECORDS


def test_names():
    assert parse_name("hf::openai/gsm8k:main/socratic#20") == ("hf::openai/gsm8k", ["main", "socratic"], 20)
    assert parse_name("org/name") == ("org/name", [], None)
    with pytest.raises(UserError, match="more than 100,000,000 rows"):
        parse_name("a#" + "9" * 5000)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, PAIR),
        ({"conversation": [{"human": "q", "assistant": "a"}], "system": "s"}, [("system", "s"), *PAIR]),
        ({"Messages": '[{"role": "user", "content": [{"type": "text", "text": "q"}]}]'}, PAIR[:1]),
        ({"instruction": "i", "input": "x", "output": "a"}, [("user", "i\nx"), PAIR[1]]),
        ({"instruction": "q", "input": "", "output": "a"}, PAIR),
        ({"Problem": "q", "ANSWER": 3, "system_prompt": "s"}, [("system", "s"), PAIR[0], ("assistant", "3")]),
        ({"query": "q", "history": [["q", "a"]]}, [*PAIR, PAIR[0]]),
        ({"query": "q", "answer": "a", "output": "b"}, PAIR[:1]),
        ({"prompt": [{"role": "user", "content": "q"}], "question": "raw"}, PAIR[:1]),
        ({"instruction": "q", "input": "", "output": "a", "text": "both"}, PAIR),
    ],
)
def test_forms(record, expected):
    (row,) = as_rows([record], "rows")
    assert [(message["role"], message["content"]) for message in row["messages"]] == expected
    assert row.items() >= (record | {"dataset": "rows"}).items()


def test_tool_calls_take_the_chat_templates_form():
    call = {"name": "add", "arguments": {"a": 1}}
    openai = {"role": "assistant", "content": None, "tool_calls": [{"function": call | {"arguments": '{"a": 1}'}}]}
    for turn in (openai, {"role": "tool_call", "content": json.dumps(call)}):
        (row,) = as_rows([{"messages": [{"human": "q"}, turn, {"role": "observation", "content": "2"}]}], "rows")
        assert row["messages"][1]["tool_calls"] == [{"type": "function", "function": call}]
        assert row["messages"][2] == {"role": "tool", "content": "2"}


def test_renames_come_first_and_keep_the_old_name(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"ask": "q", "answer": "a", "image": "x.png"}])
    (row,), _ = load_dataset(path, columns={"ask": "query", "answer": "solution", "image": "_"})
    assert (row["solution"], row["answer"], len(row["messages"]), "image" in row) == ("a", "a", 2, False)


def test_renames_ignore_letter_case(tmp_path, log):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"query": "q", "Answer": "short", "solution": "long"}])
    assert load_dataset(path, columns={"answer": "solution"})[0][0]["solution"] == "short" and not log.text
    load_dataset(path, columns={"gold": "solution"})
    assert "--columns renames 'gold'" in log.text


def test_a_csv_in_a_folder_and_nulls_in_parquet_stay_as_they_are(tmp_path):
    (tmp_path / "data").mkdir()
    for name, records in {"train.csv": RECORDS, "test.csv": RECORDS[:1]}.items():
        (tmp_path / "data" / name).write_bytes(as_csv(records).encode())
    assert contents(load_dataset(str(tmp_path / "data"))[0]) == RECORDS
    record = {"query": "q", "hint": None, "cases": [{"given": 1, "expected": None}]}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert load_dataset(str(tmp_path / "a.parquet"))[0][0].items() >= record.items()


def test_sampling_and_splitting(files):
    in_order = load_dataset(files["dataset"] + "#4", split_dataset_ratio=0.25, shuffle=False)
    assert [[row["solution"] for row in rows] for rows in in_order] == [["0", "2", "4"], ["6"]]
    assert [len(load_dataset(f"{files['dataset']}#{count}")[0]) for count in (5, 30)] == [5, 30]
    train, validation = load_dataset(files["dataset"] + "#30", split_dataset_ratio=0.3)
    assert (len(train), len(validation)) == (27, 3)
    assert not {row["solution"] for row in train} & {row["solution"] for row in validation}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"query": "q"}\n\n{"query": \n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", "", "no usable rows"),
        ("a.jsonl", '{"prompt": "q", "problem": "q"}', "line 1: exactly one of its columns"),
        ("a.jsonl", '{"query": "q", "images": ["x.png"]}', "line 1: there is no image file x.png"),
        ("a.jsonl", '{"query": "q", "videos": ["x.mp4"]}', "line 1: the videos column is not supported"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}', "a part of type audio"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", "query,solution\nq,1,5\n", "line 2 has 3 cells, but the header has 2"),
        ("a.csv", "query,solution\nq,1\nEnd of export\n", "line 3 has 1 cells"),
        ("a.csv", 'query\n"open\n', "Check the quotes"),
        ("a.csv", "query,query\n1,2\n", "twice"),
        ("a.csv", "ask,gold\nq,1\n", "no header names a prompt column"),
        ("a.csv", "kind,ask\nproblem,q\nexercise,r\n", "no header names a prompt column"),
        ("a.csv", "prompt\n[{'role' 1}]\n", "the prompt is not valid JSON"),
        ("a.csv", "query\né\n", "not UTF-8"),
        ("a.xlsx", "", "must end in"),
    ],
    ids=range(16),
)
def test_bad_files_are_explained(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text.encode("latin-1"))
    with pytest.raises(UserError, match=message):
        load_dataset(str(tmp_path / name))


def test_malformed_rows_are_counted_or_refused(tmp_path, log):
    records = [{"query": "q"}, {"messages": [{"role": "boss", "content": "q"}]}, 3, *[{"query": "q"}] * 17]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", records)
    assert len(load_dataset(path)[0]) == 18
    assert "Dropped 2 of 20 rows" in log.text and "line 2: the role 'boss'" in log.text
    with pytest.raises(UserError, match="line 2"):
        load_dataset(path, strict=True)


@pytest.mark.parametrize(("name", "end"), [("chatml", "<|im_end|>"), ("default", "<|endoftext|>")])
def test_a_base_model_is_given_a_template_and_replies_end_the_turn(name, end):
    with pytest.raises(UserError, match="has no chat template"):
        get_template(tiny.tokenizer(chat=False))
    template = get_template(tiny.tokenizer(chat=False), template_type=name)
    assert template.decode(template.encode_reply(tiny.rows()[1])) == f"It is 2{end}"
    assert set(template.tokenizer.convert_ids_to_tokens(list(template.stop_ids))) == {end, "<|endoftext|>"}


def test_system_text(tmp_path):
    (tmp_path / "system.txt").write_bytes(b"Be\r\nbrief\r\n")
    plain, own = as_rows([{"query": "q"}, {"query": "q", "system": "Mine"}], "rows")
    for given_as in ("Be\\nbrief", str(tmp_path / "system.txt")):
        template = get_template(tiny.tokenizer(), given_as)
        assert template.render_prompt(plain).startswith("<|im_start|>system\nBe\nbrief<|im_end|>")
        assert "brief" not in template.render_prompt(own)


@pytest.mark.parametrize(("strategy", "lengths"), [("left", [20, 25]), ("delete", [20, 20])])
def test_long_prompts(strategy, lengths, log):
    template = get_template(tiny.tokenizer(), max_length=25)
    stream = RowStream(as_rows([{"query": "q"}, {"query": "q" * 50}], "rows"), seed=0, shuffle=False)
    samples = PromptEncoder(template, GKDSample, strategy, 8).draw(stream, prompts=2, size=1)
    assert [len(sample.prompt_token_ids) for sample in samples] == lengths
    assert template.decode(samples[1].prompt_token_ids).endswith("assistant\n")
    assert "rows[1] has 69 tokens" in log.text


def test_a_row_that_the_template_rejects_stops_the_check_but_not_the_run(log):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{{ raise_exception('No system role') if messages | length > 1 else messages[0].content }}"
    )
    rows = as_rows([{"query": "q", "system": "s"}, {"query": "q"}], "rows")
    encoder = PromptEncoder(get_template(tokenizer), GKDSample, "left", 8)
    with pytest.raises(UserError, match=r"rows\[0\].*No system role"):
        encoder.check(rows, "training", with_reply=False)
    assert len(encoder.draw(RowStream(rows, seed=0, shuffle=False), prompts=2, size=1)) == 2
    assert encoder.problems == {"rejected_rows": 2} and "rows[0] is skipped" in log.text


def test_tables_empty_cells_and_arrays(tmp_path):
    (row,) = as_rows([{"messages": np.array([{"human": "q"}, {"human": "r"}]), "system": float("nan")}], "rows")
    assert [message["content"] for message in row["messages"]] == ["q", "r"]
    tools = [[{"name": "a", "x": 1}], [{"name": "b", "y": 2}]]
    pq.write_table(pa.table({"query": ["q", "q"], "tools": tools}), tmp_path / "a.parquet")
    assert [row["tools"] for row in load_dataset(str(tmp_path / "a.parquet"))[0]] == tools


def test_several_tool_calls_are_one_turn():
    call = {"role": "tool_call", "content": '{"name": "f"}'}
    (row,) = as_rows([{"messages": [{"human": "q", "assistant": "Calling"}, call, call]}], "rows")
    assert [len(message.get("tool_calls", ())) for message in row["messages"]] == [0, 2]


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("qwen3_5_think", "<|im_end|>"),
        ("llama3_1", "<|eot_id|>"),
        ("gemma3", "<end_of_turn>"),
        ("deepseek_r1_distill", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    ],
)
@pytest.mark.parametrize("content", ["Four", "<think>\nHm\n</think>\n\nFour"])
def test_published_templates(name, end, content):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens([end, "\n\n"])
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    template, (row,) = get_template(tokenizer), as_rows([{"query": "2 + 2?", "response": content}], "rows")
    assert template.decode([template.end_of_turn_id]) == end
    text = template.decode_reply(template.encode_prompt(row), template.encode_reply(row))
    assert text.endswith(f"Four{end}") and ("Hm" in text) == ("Hm" in content)
    assert text.count("<think>") == text.count("</think>") <= 1
