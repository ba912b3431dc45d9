"""Tools in ReAct's plain text, for models whose chat template has no form for them."""

import json
import re
from itertools import pairwise
from typing import Any

from swift.rl_core.requests import Messages

_INSTRUCTIONS = """You can use these tools:

{tools}

First reason inside <think> </think> tags. To use a tool, then write:
Action: its name, one of [{names}]
Action Input: its arguments, as a JSON object
Its result comes back as an Observation. When you need no more tools, write:
Final Answer: your answer"""
_ACTION = re.compile(r"Action:[ \t]*(.*)\s+Action Input:\s*")


def as_react(messages: Messages, tools: list[Any]) -> Messages:
    """With no tool calls and no tool messages left."""
    functions = [tool.get("function", tool) for tool in tools]
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    text = _INSTRUCTIONS.format(tools=listing, names=", ".join(function["name"] for function in functions))
    has_system = messages[0]["role"] == "system"
    written = [{"role": "system", "content": f"{messages[0]['content']}\n\n{text}" if has_system else text}]
    for previous, message in pairwise([{"role": ""}, *messages[has_system:]]):
        content = message["content"]
        if message["role"] == "tool":
            before = f"{written.pop()['content']}\n" if previous["role"] == "tool" else ""
            written.append({"role": "user", "content": f"{before}Observation: {content}"})
            continue
        calls = [call["function"] for call in message.get("tool_calls", ()) if not _ACTION.search(content)]
        actions = [
            f"Action: {one['name']}\nAction Input: {json.dumps(one['arguments'], ensure_ascii=False)}" for one in calls
        ]
        written.append({"role": message["role"], "content": "\n".join(filter(None, [content, *actions]))})
    return written


def parse_react(text: str) -> dict[str, Any]:
    """The assistant message. Calls in its thinking, or after an observation that it made up, do not count."""
    answer = text.rpartition("</think>")[2].partition("Observation:")[0]
    calls = [
        {"name": match[1].strip(), "arguments": json.JSONDecoder().raw_decode(answer, match.end())[0]}
        for match in _ACTION.finditer(answer)
    ]
    return {
        "role": "assistant",
        "content": text,
        "tool_calls": [{"type": "function", "function": one} for one in calls],
    }
