"""Datasets whose rows have changed since checkpoint format 1."""

import gzip
import json
import zlib
from pathlib import Path

from swift.dataset import DatasetMeta, MessagesPreprocessor, register_dataset


def build_message(role, content):
    return {"role": role, "content": content}


def format_jsonl(build_record, indices=range(20)):
    return "".join(json.dumps(build_record(n)) + "\n" for n in indices)


def build_query(n):
    return {"query": f"q{n}", "response": f"a{n}"}


def build_dialogue(n):
    return {"messages": [build_message("user", f"q{n}"), build_message("gpt" if n % 4 else "model", f"a{n}")]}


def build_prefill(n):
    prompt = [build_message("user", f"q{n}"), build_message("assistant", "It is")]
    return {"prompt": prompt, "completion": [build_message("assistant", f" {n}")]}


def build_written_completion(n):
    return {"prompt": [build_message("user", f"q{n}")], "completion": json.dumps([build_message("assistant", f"a{n}")])}


FILES = {
    "context.jsonl": format_jsonl(lambda n: {"instruction": f"q{n}", "context": f"c{n}", "response": f"a{n}"}),
    "roles.jsonl": format_jsonl(build_dialogue),
    "prefill.jsonl": format_jsonl(build_prefill),
    "written_completion.jsonl": format_jsonl(build_written_completion),
    "malformed.jsonl": format_jsonl(lambda n: build_query(n) if n % 3 else {"query": ""}),
    "duplicates.jsonl": format_jsonl(lambda n: build_query(n % 5)),
    "nested.jsonl": format_jsonl(lambda n: build_query(n) | {"extra": {"rule": f"r{n}"}}),
    "quotes.tsv": 'query\tresponse\n"open\tx\nclose"\ty\n' + "".join(f"q{n}\ta{n}\n" for n in range(20)),
    "ambiguous.tsv": 'query\n"open\nclose"\n' + "".join(f"q{n}\n" for n in range(20)),
    "omitted/train.jsonl": format_jsonl(build_query),
    "omitted/extra.jsonl": format_jsonl(build_query, range(20, 30)),
    "notes/train.jsonl": format_jsonl(build_query),
    "notes/todo.txt": "Add rows.\n",
    "compressed/rows.csv.gz": "query,response\n" + "".join(f"q{n},00{n}\n" for n in range(20)),
}
COLUMNS = {"nested.jsonl": {"extra.rule": "system"}}


def write_inputs():
    """Into the working directory."""
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    for name, path, preprocess_func in [
        ("preprocessed_roles", "roles.jsonl", MessagesPreprocessor()),
        ("preprocessed_table", "compressed", lambda table: table),
    ]:
        meta = DatasetMeta(dataset_name=name, dataset_path=path, preprocess_func=preprocess_func)
        register_dataset(meta, exist_ok=True)


def summarise_rows(rows):
    """The row count, and a checksum of every column."""
    records = list(rows)
    return len(records), zlib.crc32(json.dumps(records, sort_keys=True).encode())
