"""The base classes and registries of multi-turn plugins."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

from swift.rl_core.requests import (
    ChatCompletionResponseChoice,
    Messages,
    RequestConfig,
    RolloutInferRequest,
    RolloutOutput,
)

Choice = ChatCompletionResponseChoice


class MultiTurnScheduler:
    """Decides what follows each reply. One serves all trajectories, and each hook may be plain or async."""

    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, *args: Any, **kwargs: Any) -> None:
        self.infer_engine, self.max_turns, self._tokenizer = infer_engine, max_turns, kwargs.get("tokenizer")

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer or getattr(self.infer_engine, "tokenizer", None)

    def __getattr__(self, name: str) -> Any:
        """As in ms-swift, it has its engine's `template` and the like."""
        engine = vars(self).get("infer_engine")
        if name == "engine":
            return engine
        return getattr(engine, name) if hasattr(engine, name) else self.__getattribute__(name)

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        """May change the request before its first turn."""

    async def on_turn_end(
        self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int
    ) -> dict[str, Any]:
        """May return `done`, which overrules `check_finished`, and `rollout_infos`."""
        return {}

    def check_finished(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> bool:
        return response_choice.finish_reason == "length" or bool(self.max_turns and current_turn >= self.max_turns)

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        """Returns the next `infer_request`, and maybe `rollout_infos` or this turn's ids and mask."""
        raise NotImplementedError(f"{type(self).__name__} needs a `step` or a `run` of its own.")

    async def on_trajectory_end(self, infer_request: RolloutInferRequest) -> None:
        """Called however the trajectory ended."""

    async def run(self, infer_request: RolloutInferRequest, request_config: RequestConfig, **kwargs: Any) -> Any:
        """A RolloutOutput, or a list of them."""
        request, infos, ids, masks = infer_request, dict[str, Any](), list[list[int]](), list[Any]()
        await awaited(self.on_trajectory_start([request]))
        while True:
            response = await self.infer_engine.infer_async(request, request_config, **kwargs)
            if not response.choices[0].token_ids:  # there was no room for it
                break
            choice, turn = response.choices[0], len(ids) + 1
            add_reply(request.messages, choice.message.content)
            ids.append(list(choice.token_ids))
            masks.append(None)
            ending = await awaited(self.on_turn_end(request, choice, turn)) or {}
            infos |= ending.get("rollout_infos") or {}
            is_done = ending.get("done", await awaited(self.check_finished(request, choice, turn)))
            if is_done or turn == self.max_turns:
                break
            following = await awaited(self.step(request, choice, turn))
            request, infos = following["infer_request"], infos | (following.get("rollout_infos") or {})
            ids[-1], masks[-1] = (
                list(following.get("response_token_ids") or ids[-1]),
                following.get("response_loss_mask"),
            )
        infos = {"images": request.images} | infos if request.images else infos
        return RolloutOutput(response, request.messages, ids, masks, infos)

    # ms-swift's helpers for a plugin's own `step` or `run`.

    def append_assistant_completion(self, infer_request: RolloutInferRequest, completion: str) -> bool:
        """Whether that continued a message."""
        count = len(infer_request.messages)
        add_reply(infer_request.messages, completion)
        return len(infer_request.messages) == count

    def get_response_token_data(
        self,
        infer_request: RolloutInferRequest,
        response_choice: Choice,
        is_continuation: bool = False,
        response_token_ids: list[int] | None = None,
        response_loss_mask: list[int] | None = None,
    ) -> tuple[list[int], list[int]]:
        """A response prefix is part of the prompt here, so it is never among these ids."""
        ids = list(response_token_ids or response_choice.token_ids or ())
        return ids, list(response_loss_mask or [1] * len(ids))

    def prepare_response_continuation(self, response_choice: Choice) -> tuple[list[int], list[int], list[float]]:
        ids = list(response_choice.token_ids or ())
        return ids, [1] * len(ids), self._extract_logprobs_from_choice(response_choice)

    @staticmethod
    def _extract_logprobs_from_choice(response_choice: Choice) -> list[float]:
        return [token["logprob"] for token in (response_choice.logprobs or {}).get("content", ())]


class Env(ABC):
    def __init__(self, env_config: dict[str, Any]) -> None:
        self.env_config = env_config

    @abstractmethod
    async def reset(self, config: RolloutInferRequest) -> tuple[str, dict[str, Any], str]:
        """The first observation, information to log, and the system text."""

    @abstractmethod
    async def step(self, action: Messages) -> tuple[str, float, bool, dict[str, Any]]:
        """The next observation, the reward, whether the episode is over, and information to log."""

    async def close(self) -> None:  # noqa: B027
        """Called however the episode ended."""


def add_reply(messages: Messages, text: str) -> None:
    """A trailing assistant message is one that the model has continued."""
    if messages[-1]["role"] == "assistant":
        messages[-1]["content"] = (messages[-1]["content"] or "") + text
    else:
        messages.append({"role": "assistant", "content": text})


def through_last_reply(messages: Messages) -> Messages:
    replies = [end for end, message in enumerate(messages, 1) if message["role"] == "assistant" and _is_filled(message)]
    return messages[: max(replies, default=None)]


def _is_filled(message: dict[str, Any]) -> bool:
    return bool(message["content"] or message.get("tool_calls"))


async def awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


multi_turns: dict[str, Any] = {}
envs: dict[str, Any] = {}
