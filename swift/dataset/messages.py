"""The ways that people write dialogues, to the one that chat templates take."""

import ast
import json
import re
from typing import Any

from swift.dataset.format1 import FORMAT1_ROLES
from swift.rl_core.pictures import IMAGE_TAG
from swift.rl_core.requests import Messages
from swift.utils.errors import UserError

_PYTHON_LITERAL = re.compile(r"[\[{(\s]+'")
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})\s+(?=\{)""")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), "tool_call"),
    **dict.fromkeys(("tool", "tool_response", "observation", "function", "function_response", "ipython"), "tool"),
}


def structured(value: Any, column: str, kind: type) -> Any:
    """A list or an object, which a table's cell holds as JSON or, if pandas wrote it, as Python."""
    if isinstance(value, str):
        try:
            value = _python_value(value) if _PYTHON_LITERAL.match(value) else json.loads(value)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
            raise UserError(f"{column} is not valid JSON ({error})") from error
    if not isinstance(value, kind):
        raise UserError(f"{column} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def _python_value(text: str) -> Any:
    """NumPy, which the datasets library writes its cells through, leaves out the commas between objects."""
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or ",", text))


class UnsupportedColumnError(UserError):
    """Not a malformed row, so not one to drop: the dataset asks for something that would be left undone."""


def as_text(value: Any, what: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(as_text(part.get("text"), what) for part in value)
    if not isinstance(value, str | int | float):
        raise UserError(f"{what} must be text, not {type(value).__name__}")
    try:
        str(value).encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{what} holds half of a surrogate pair") from error
    return str(value)


def standard_messages(value: Any, as_format1: bool = False) -> Messages:
    messages: Messages = []
    for entry in structured(value, "messages", list):
        turn = {
            str(key).lower(): item for key, item in structured(entry, "a message", dict).items() if item is not None
        }
        if "role" in turn or "from" in turn:
            written_role = str(turn.get("role", turn.get("from"))).lower()
            is_call = _ROLES.get(written_role) == "tool_call"
            message = _standard_message(turn, as_format1)
            if (
                is_call and messages and messages[-1]["role"] == "assistant"
            ):  # one turn may speak and make several calls
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            elif written_role == "developer" and messages and messages[-1]["role"] == "system":
                messages[-1]["content"] += f"\n\n{message['content']}"  # many templates render one system message only
            else:
                messages.append(message)
        elif "human" in turn:  # ShareGPT's pairs
            roles = [role for role in ("system", "human", "assistant") if role in turn]
            messages += [_standard_message({"role": role, "content": turn[role]}) for role in roles]
        else:
            raise UserError(f"a message needs a role and content, but has the keys {sorted(turn)}")
    return messages


def _standard_message(turn: dict[str, Any], as_format1: bool = False) -> dict[str, Any]:
    written_role = turn.pop("role", None) or turn.pop("from", None)
    role, content = _ROLES.get(str(written_role).lower()), turn.pop("content", turn.pop("value", None))
    if role is None or (as_format1 and str(written_role).lower() not in FORMAT1_ROLES):
        raise UserError(f"the role {written_role!r} is not one of system, user, assistant, tool_call and tool")
    if role == "tool_call":
        role, content, turn["tool_calls"] = "assistant", "", [{"function": structured(content, "a tool call", dict)}]
    if "tool_calls" in turn:
        content = content or ""
        turn["tool_calls"] = [_standard_call(call) for call in structured(turn["tool_calls"], "tool_calls", list)]
    if isinstance(content, list):
        images: list[Any] = []
        content = [_as_text_part(part, images) for part in content]
        turn |= {"images": images} if images else {}
    return {"role": role, "content": as_text(content, f"the {role} message"), **turn}


def _as_text_part(part: Any, images: list[Any]) -> Any:
    """An image becomes a tag. If the part holds the image itself, that is added to `images`."""
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    if "video" in kind or "audio" in kind:
        raise UnsupportedColumnError(f"a message has a part of type {kind}, but only text and images are supported")
    if kind not in ("image", "image_url"):
        return part
    images += [part[name] for name in ("image", "image_url", "url", "path") if part.get(name) is not None][:1]
    return {"type": "text", "text": IMAGE_TAG}


def _standard_call(entry: Any) -> dict[str, Any]:
    call = structured(entry, "a tool call", dict)
    function = structured(call.get("function"), "a tool call's function", dict)
    arguments = structured(function.get("arguments") or {}, "a tool call's arguments", dict)
    return call | {"type": "function", "function": function | {"arguments": arguments}}
