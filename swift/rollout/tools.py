"""Plain Python functions as tools. Nothing is executed but those that the user has given."""

import asyncio
import inspect
import json
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from swift.rl_core.interaction import Choice, MultiTurnScheduler, awaited
from swift.rl_core.pictures import IMAGE_TAG
from swift.rl_core.requests import RolloutInferRequest
from swift.rollout.trajectory import CURRENT
from swift.template import Template
from swift.template.react import parse_react
from swift.utils.errors import UserError

Tool = Callable[..., Any]
tools: dict[str, Tool] = {}  # by the names that --tools takes


def schema_of(tool: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:  # its two kinds of error have no common base
        raise UserError(
            f"The tool {getattr(tool, '__name__', tool)} needs type hints, and a docstring whose `Args:` describes "
            f"each argument. {error}"
        ) from error


class ToolScheduler(MultiTurnScheduler):
    """Answers each reply's calls, together, until a reply has none."""

    def __init__(
        self, infer_engine: Any, max_turns: int | None, functions: Sequence[Tool], seconds: float, max_length: int
    ) -> None:
        super().__init__(infer_engine, max_turns)
        self._template: Template = infer_engine.template
        self._functions = {one["function"]["name"]: f for one, f in zip(self._template.tools, functions, strict=True)}
        if len(self._functions) < len(functions):
            raise UserError("Two tools have the same name. Rename one.")
        self._seconds, self._max_length = seconds, max_length
        self._counts: dict[Any, Counter[str]] = {}
        self._results: dict[Any, list[dict[str, str]]] = {}
        markers = [IMAGE_TAG, *(token.content for token in self.tokenizer.added_tokens_decoder.values())]
        self._markers = re.compile("|".join(re.escape(marker) for marker in markers if marker[1:].strip()))
        if not self._template.agent_template:
            _teach_parsing(self.tokenizer)

    async def on_turn_end(
        self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int
    ) -> dict[str, Any]:
        counts = self._counts.setdefault(infer_request.uuid, Counter(tool_calls=0, tool_errors=0, tool_timeouts=0))
        results: list[dict[str, str]] = []
        if not self.check_finished(infer_request, response_choice, current_turn):
            try:
                message = self._parsed(response_choice)
                json.dumps(message, ensure_ascii=False).encode()  # JSON can spell half a character, which no text holds
                calls = [
                    (call["function"]["name"], call["function"].get("arguments") or {})
                    for call in message.get("tool_calls") or ()
                ]
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
                counts.update(tool_calls=1, tool_errors=1)
                results = [self._as_message("error", f"Error: the call could not be read. {error}")]
            else:
                results = await asyncio.gather(*(self._call(name, arguments, counts) for name, arguments in calls))
                is_writable = all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls)
                if calls and is_writable:
                    infer_request.messages[-1] = {"role": "assistant", "content": ""} | message
        self._results[infer_request.uuid] = results
        return {"done": not results, "rollout_infos": dict(counts)}

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        infer_request.messages += self._results.pop(infer_request.uuid)
        return {"infer_request": infer_request}

    async def on_trajectory_end(self, infer_request: RolloutInferRequest) -> None:
        self._counts.pop(infer_request.uuid, None)
        self._results.pop(infer_request.uuid, None)

    def _parsed(self, choice: Choice) -> dict[str, Any]:
        if self._template.agent_template:
            return parse_react(choice.message.content)
        turn = CURRENT.get().turns[-1]
        parse = partial(self.tokenizer.parse_response, prefix=turn.prompt_ids, tools=list(self._template.tools))
        try:
            return parse(turn.token_ids)
        except ValueError:  # Llama ends a call with another stop token than the one that its parser knows
            return parse([*turn.token_ids[:-1], self._template.end_of_turn_id])

    async def _call(self, name: Any, arguments: Any, counts: Counter[str]) -> dict[str, str]:
        counts["tool_calls"] += 1
        try:
            if (function := self._functions.get(str(name))) is None:
                raise LookupError(f"there is no tool {name}. The tools are {', '.join(self._functions)}")
            async with (limit := asyncio.timeout(self._seconds)):
                result = await awaited(await _started(function, arguments))
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except (Exception, SystemExit) as error:
            is_late = isinstance(error, TimeoutError) and limit.expired()
            counts["tool_timeouts" if is_late else "tool_errors"] += 1
            text = (
                f"Error: no answer within {self._seconds:g} s."
                if is_late
                else f"Error: {type(error).__name__}: {error}"
            )
        return self._as_message(str(name), text)

    def _as_message(self, name: str, text: str) -> dict[str, str]:
        if len(text) > self._max_length:
            text = f"{text[: self._max_length]}\n[Cut: {len(text) - self._max_length} more characters.]"
        # A result is text, and must not become the tokens that open and close turns.
        text = self._markers.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)
        return {"role": "tool", "name": name, "content": text.encode(errors="replace").decode()}


async def _started(function: Tool, arguments: dict[str, Any]) -> Any:
    """A plain function gets a thread of its own, which can be left behind if it hangs."""
    if inspect.iscoroutinefunction(function):
        return function(**arguments)
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def call() -> None:
        try:
            outcome.set_result(function(**arguments))
        except BaseException as error:
            is_passable = isinstance(error, Exception) and not isinstance(error, StopIteration)  # to a coroutine
            outcome.set_exception(error if is_passable else RuntimeError(repr(error)))

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(outcome)


def _teach_parsing(tokenizer: Any) -> None:
    """A tokenizer may say itself how its replies are parsed. TRL knows that for the common templates."""
    from trl.chat_template_utils import add_response_schema

    try:
        if not getattr(tokenizer, "response_template", None):
            add_response_schema(tokenizer)
    except ValueError as error:
        raise UserError(
            "This chat template has no known form for tool calls. Give --agent_template react_grpo, or give the "
            "tokenizer a response_template."
        ) from error
