"""A record in any of the known forms, to a row that has `messages` and keeps its other columns."""

import math
import re
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from swift.dataset.images import standard_images
from swift.dataset.messages import UnsupportedColumnError, as_text, standard_messages, structured
from swift.rl_core.pictures import IMAGE_TAG
from swift.rl_core.requests import Messages, without_reply
from swift.utils.errors import UserError

_ALIASES = {
    "messages": ("conversation", "conversations"),
    "query": ("prompt", "input", "instruction", "question", "problem"),
    "response": (
        *("answer", "output", "target", "targets", "answer_key", "answers"),
        *("solution", "text", "completion", "content"),
    ),
    "system": ("system_prompt",),
}
_STRUCTURED = {"tools": list, "objects": dict, "chat_template_kwargs": dict}
_REJECTED = ("rejected_messages", "rejected_response", "rejected")
_IMAGES = ("images", "image")
_UNSUPPORTED = ("video", "videos", "audio", "audios")
_MEANINGFUL = (*_IMAGES, *_UNSUPPORTED, *_STRUCTURED, "teacher_prompt")
_DIALOGUE_START = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")
MAX_NESTING = 100  # copying a row recurses


def is_prompt_column(name: str) -> bool:
    return name.lower() in ("messages", "query", "chosen", *_ALIASES["messages"], *_ALIASES["query"])


def renamed(record: Any, renames: Mapping[str, str], as_format1: bool = False) -> dict[str, Any]:
    if not isinstance(record, Mapping):
        raise UserError(f"a row must be an object with named columns, not {type(record).__name__}")
    nested = {
        path: _get_nested_field(record, path) for path in renames if "." in path and not _has_column(record, path)
    }
    nested = {path: value for path, value in nested.items() if value is not None and not as_format1}
    targets = {name: new for name in record if (new := new_name(name, renames, record))} if renames else {}
    kept = {name: _plain(value) for name, value in record.items() if name not in targets}
    kept |= {new: _plain(record[name]) for name, new in targets.items()}
    return kept | nested | {renames[path]: value for path, value in nested.items()}


def _has_column(record: Mapping[str, Any], name: str) -> bool:
    return any(new_name(key, {name: name}) for key in record)


def _get_nested_field(value: Any, path: str) -> Any:
    """The value at a dotted path of keys and list indices, or None. A table's cell holds an object as text."""
    for key in path.split("."):
        if isinstance(value, str):
            with suppress(UserError):
                value = structured(value, path, object)
        fields = dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, Mapping) else {}
        value = _plain(
            fields.get(key, {str(name).strip().lower(): item for name, item in fields.items()}.get(key.lower()))
        )
    return value


def new_name(name: Any, renames: Mapping[str, str], names: Container[str] = ()) -> str | None:
    """Letter case does not matter, unless another of `names` matches exactly."""
    alike = (new for old, new in renames.items() if old.lower() == str(name).strip().lower() and old not in names)
    return renames.get(name) or next(alike, None)


def from_arrow(record: Any) -> Any:
    """Arrow gives every object the keys of all the others, as nulls, which a chat template would write out."""
    if not isinstance(record, Mapping):
        return record
    rendered = {name for name in record if name in (*_STRUCTURED, *_REJECTED) or is_prompt_column(str(name))}
    return {name: _without_nulls(value) if name in rendered else value for name, value in record.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def original_columns(record: Mapping[str, Any]) -> dict[str, Any]:
    """Rewards see each column under its original name too, unless that name has a meaning here."""
    return {name: _plain(value) for name, value in record.items() if str(name).lower() not in _MEANINGFUL}


def was_renamed(row: Mapping[str, Any], old: str, new: str) -> bool:
    """Whether the record that a finished row came from had the column `old`."""
    return new in row if old.lower() in _MEANINGFUL else _has_column(row, old)


def standard_columns(record: Mapping[str, Any]) -> dict[str, Any]:
    """`messages`, `query`, `response` and `system`, as far as the record has them under any name."""
    columns = _filled(record)
    return {target: value for target in _ALIASES if (value := _find(columns, target)) is not None}


def standard_row(
    record: Any, renames: Mapping[str, str], folder: Path = Path(), as_format1: bool = False
) -> dict[str, Any]:
    named = renamed(record, renames, as_format1)
    _check_nesting(named)
    columns = _filled(named)
    for name in _UNSUPPORTED:
        if columns.get(name):
            raise UnsupportedColumnError(
                f'the {name} column is not supported. To train without it, give --columns \'{{"{name}": "_"}}\''
            )
    messages, prefill = _build_dialogue(columns, as_format1)
    if (system := _find(columns, "system")) and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": as_text(system, "the system text")})
    images = standard_images(next((columns[name] for name in _IMAGES if columns.get(name)), None), messages, folder)
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise UserError("it has no user message with any text")
    row = original_columns(record) | {name: v for name, v in named.items() if str(name).strip().lower() not in _IMAGES}
    row |= {"images": images} if images else {}
    row |= {name: structured(columns[name], name, kind) for name, kind in _STRUCTURED.items() if name in columns}
    if prefill:
        row["chat_template_kwargs"] = (row.get("chat_template_kwargs") or {}) | {"response_prefix": prefill}
    row |= {name: as_text(columns[name], name) for name in ["teacher_prompt"] if name in columns}
    return row | ({"solution": columns["solution"]} if "solution" in columns else {}) | {"messages": messages}


def preference_dialogues(row: Mapping[str, Any]) -> tuple[Messages, Messages]:
    """The chosen and the rejected dialogue of a standard row, in ms-swift's form or TRL's."""
    columns, messages, as_format1 = _filled(row), row["messages"], getattr(row, "as_format1", False)
    prompt = without_reply(messages)
    rejected = next((name for name in _REJECTED if name in columns), None)
    has_own = prompt != messages and not (rejected == "rejected" and "chosen" in columns)
    if rejected is None or not (has_own or "chosen" in columns):
        raise UserError(
            "is no preference pair. It needs a response and a rejected_response, or the columns chosen and rejected. "
            "For another kind of training, give --rlhf_type"
        )
    if other := next((name for name in ("rejected_images", "rejected_tools") if columns.get(name)), None):
        raise UserError(f"has {other}, which is not supported: both replies must answer the same prompt")
    chosen = messages if has_own else _completed(prompt, columns, "chosen", as_format1)
    if rejected == "rejected_response":  # it stands for all that follows the question, calls of tools included
        prompt = messages[: max(end for end, message in enumerate(messages, 1) if message["role"] == "user")]
    return chosen, _completed(prompt, columns, rejected, as_format1)


def _completed(prompt: Messages, columns: Mapping[str, Any], name: str, as_format1: bool) -> Messages:
    """The column holds a reply's text, the messages that follow the prompt, or a whole dialogue."""
    value = columns[name]
    if not (isinstance(value, list | dict) or _is_written_dialogue(value)):
        value = {"role": "assistant", "content": value}
    try:
        messages = standard_messages([value] if isinstance(value, dict) else value, as_format1)
    except UserError as error:
        raise UserError(f"has a malformed {name} column: {error}") from error
    if not messages or messages[-1]["role"] != "assistant":
        raise UserError(f"has a {name} column that does not end in the assistant's reply")
    if messages[0]["role"] == "assistant":
        may_have_prefill = _is_dialogue(_find(columns, "query")) and not as_format1
        options = columns.get("chat_template_kwargs", {}) if may_have_prefill else {}
        return prompt + _prepend_prefill(options.get("response_prefix", ""), messages)
    if messages[0]["role"] != "system" and prompt[0]["role"] == "system":
        messages.insert(0, prompt[0])
    tags = sum(message["content"].count(IMAGE_TAG) for message in prompt)
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    first["content"] = IMAGE_TAG * (tags - sum(one["content"].count(IMAGE_TAG) for one in messages)) + first["content"]
    return messages


def query_dialogue(query: Any, response: Any, history: Any) -> Messages:
    turns: list[tuple[str, Any]] = []
    for pair in structured(history or [], "history", list):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise UserError("history must be a list of [query, response] pairs")
        turns += zip(("user", "assistant"), pair, strict=True)
    turns += [("user", query), *([("assistant", response)] if isinstance(response, str | int | float) else [])]
    return [{"role": role, "content": as_text(text, f"the {role} message")} for role, text in turns]


def alpaca_query(instruction: Any, given: Any) -> str:
    return "\n".join(
        as_text(part, "the instruction and its input") for part in (instruction, given) if part not in (None, "")
    )


def _filled(record: Mapping[str, Any]) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in record.items() if value not in (None, "")}


def _check_nesting(record: Mapping[str, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(MAX_NESTING):
        inside = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in inside if isinstance(item, dict | list)]):
            return
    raise UserError(f"it is nested more than {MAX_NESTING} deep")


def _plain(value: Any) -> Any:
    """pandas has arrays for lists, and NaN for an empty cell."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and math.isnan(value) else value


def _build_dialogue(columns: dict[str, Any], as_format1: bool) -> tuple[Messages, str]:
    """The messages, and the prefill that the reply is to continue, if any."""
    if (dialogue := _find(columns, "messages")) is not None:
        return standard_messages(dialogue, as_format1), ""
    is_alpaca = "instruction" in columns and "input" in columns
    if (
        query := alpaca_query(columns["instruction"], columns["input"]) if is_alpaca else _find(columns, "query")
    ) is None:
        if _is_dialogue(chosen := columns.get("chosen")):  # TRL's implicit prompt
            return standard_messages(chosen, as_format1), ""
        raise UserError(
            f"exactly one of its columns {sorted(columns)} must be the prompt (messages, query, "
            f'{", ".join(_ALIASES["query"])}). Name it with --columns \'{{"yours": "query"}}\''
        )
    response = _find(columns, "response")
    if _is_dialogue(query):  # TRL's conversational form
        prompt = structured(query, "the prompt", list)
        completion = response if "completion" in columns and _is_dialogue(response) else []
        if as_format1:
            return standard_messages(prompt + (completion if isinstance(completion, list) else []), as_format1), ""
        return _join_completion(prompt, structured(completion, "the completion", list))
    has_context = "context" in columns and not as_format1
    if has_context and (is_alpaca or query in (columns.get("instruction"), columns.get("question"))):
        query = _append_context(as_text(query, "the prompt"), columns["context"])
    return query_dialogue(query, response, columns.get("history")), ""


def _join_completion(prompt: list[Any], completion: list[Any]) -> tuple[Messages, str]:
    """An assistant's text at the end of `prompt` is a prefill, and becomes the start of the completion's reply."""
    messages, replies = standard_messages(prompt), standard_messages(completion)
    ends_in_prefill = messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
    if not ends_in_prefill or (replies and replies[0]["role"] != "assistant"):
        return standard_messages([*prompt, *completion]), ""
    prefill = messages.pop()["content"]
    return messages + _prepend_prefill(prefill, replies), prefill


def _prepend_prefill(prefill: str, replies: Messages) -> Messages:
    return [reply | {"content": prefill + reply["content"]} for reply in replies[:1]] + replies[1:]


def _append_context(query: str, context: Any) -> str:
    """Dolly's and SQuAD's passage, or a list of passages, without which the query cannot be answered."""
    passages = [as_text(part, "the context column") for part in (context if isinstance(context, list) else [context])]
    return "\n".join([query, *(passage for passage in passages if passage.strip() not in query)])


def _is_dialogue(value: Any) -> bool:
    return isinstance(value, list) or _is_written_dialogue(value)


def _is_written_dialogue(value: Any) -> bool:
    """A list of messages, as a table's cell holds it."""
    return isinstance(value, str) and bool(_DIALOGUE_START.match(value)) and value.rstrip().endswith("}]")


def _find(columns: Mapping[str, Any], target: str) -> Any:
    """The column with that name, or else its alias, if exactly one claims it or the form says which."""
    claims = [columns[alias] for alias in _ALIASES[target] if alias in columns]
    if target == "response" and {"instruction", "output"} <= columns.keys():  # Alpaca, which often has `text` too
        claims = [columns["output"]]
    if target == "query" and _is_dialogue(prompt := columns.get("prompt")):
        claims = [prompt]  # TRL's, often beside the question that it was made from
    return columns.get(target, claims[0] if len(claims) == 1 else None)
