"""`--split_dataset_ratio` keeps the copies of a prompt on one side."""

import base64

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from swift import load_dataset
from swift.utils import UserError


def write_prompts(path, prompts):
    return tiny.write_jsonl(path, [{"query": f"q{prompt}", "response": f"a{n}"} for n, prompt in enumerate(prompts)])


def get_prompts(rows):
    return [row["messages"][0]["content"] for row in rows]


def split_rows(names, ratio=0.25, **options):
    return load_dataset(names, split_dataset_ratio=ratio, **options)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.lists(st.lists(st.integers(0, 5), max_size=20), min_size=1, max_size=3), st.integers(0, 9), st.booleans())
def test_no_prompt_is_on_both_sides_and_no_row_is_lost(tmp_path_factory, prompt_lists, seed, shuffle):
    directory = tmp_path_factory.mktemp("split")
    names = [write_prompts(directory / f"{n}.jsonl", [*own, f"x{n}", f"y{n}"]) for n, own in enumerate(prompt_lists)]
    train, validation = split_rows(names, seed=seed, shuffle=shuffle)
    assert not set(get_prompts(train)) & set(get_prompts(validation))
    assert sorted(row.origin for row in [*train, *validation]) == sorted(row.origin for row in load_dataset(names)[0])


@pytest.mark.parametrize(("ratio", "expected_count"), [(0.25, 8), (0.2, 8), (0.01, 4)])
def test_the_validation_size_follows_the_ratio(tmp_path, ratio, expected_count):
    train, validation = split_rows(write_prompts(tmp_path / "a.jsonl", [*range(10)] * 4), ratio)
    assert (len(train), len(validation)) == (40 - expected_count, expected_count)


def test_distinct_prompts_are_split_as_rows_are(tmp_path):
    path = write_prompts(tmp_path / "a.jsonl", range(20))
    expected = load_dataset(path, split_dataset_ratio=0.25, as_format1=True)
    assert list(map(list, split_rows(path))) == list(map(list, expected))


def test_a_stream_skips_copies_of_validation_prompts(tmp_path):
    names = [
        write_prompts(tmp_path / name, prompts) + "#4" for name, prompts in [("a.json", "0102"), ("b.json", "1303")]
    ]
    train, validation = split_rows(names, streaming=True)
    assert (get_prompts(train), get_prompts(validation)) == (["q3", "q2", "q3"], ["q0", "q1"])


@pytest.mark.parametrize("column", ["images", "env_config", "system"])
def test_rows_with_one_query_can_have_distinct_prompts(tmp_path, column):
    values = ["data:image/png;base64," + base64.b64encode(bytes([n % 4])).decode() for n in range(8)]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"query": "q", column: value} for value in values])
    first, second = split_rows(path)[1]
    assert first[column] == second[column]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_single_prompt_cannot_be_split(tmp_path, streaming):
    with pytest.raises(UserError, match="more distinct prompts"):
        split_rows(write_prompts(tmp_path / "a.jsonl", "0000") + "#4", streaming=streaming)
