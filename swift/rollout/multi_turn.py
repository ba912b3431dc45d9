"""The built-in schedulers, under ms-swift's names and import path."""

from bisect import bisect_right
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from swift.dataset.messages import structured
from swift.rewards.orm import MathAccuracy
from swift.rl_core.interaction import Choice, Env, MultiTurnScheduler, awaited, multi_turns
from swift.rl_core.requests import RolloutInferRequest
from swift.rollout.gym_env import RETRY, registered_env
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

__all__ = [
    "GYMScheduler",
    "MathTipsScheduler",
    "MultiTurnScheduler",
    "OpenEnvScheduler",
    "RolloutScheduler",
    "ThinkingModelTipsScheduler",
    "multi_turns",
]
RolloutScheduler = MultiTurnScheduler  # ms-swift's base for those with a `run` of their own


class _SecondChance(MultiTurnScheduler):
    """A wrong answer to a maths problem gets one more turn."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.acc_func = kwargs.get("acc_function") or MathAccuracy()

    def check_finished(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> bool:
        if current_turn > 1 or super().check_finished(infer_request, response_choice, current_turn):
            return True
        return self.acc_func([response_choice.message.content], [infer_request.data_dict["solution"]])[0] == 1


class MathTipsScheduler(_SecondChance):
    """The reply is cut before its answer, and goes on after a doubt that is put in its mouth."""

    tips_prompt = "Wait, I think there is a mistake in that."

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        message, ids = infer_request.messages[-1], response_choice.token_ids or []
        reasoning = message["content"].partition("</think>")[0].partition("<answer>")[0]
        dropped, message["content"] = len(message["content"]) - len(reasoning), reasoning + self.tips_prompt
        said = ids[:-1] if response_choice.finish_reason == "stop" else ids
        room = len(self.tokenizer.decode(said)) - dropped
        kept = bisect_right(range(len(said)), room, key=lambda last: len(self.tokenizer.decode(said[: last + 1])))
        return {
            "infer_request": infer_request,
            "response_token_ids": ids[: kept or 1],
            "response_loss_mask": [1] * kept or [0],
        }


class ThinkingModelTipsScheduler(_SecondChance):
    """The model is told to look again, with its earlier thinking gone."""

    tips_prompt = RETRY

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        messages = infer_request.messages
        messages[-1]["content"] = messages[-1]["content"].rpartition("</think>")[2].strip()
        messages.append({"role": "user", "content": self.tips_prompt})
        # Its own mask has this turn trained under --loss_scale last_round too, as ms-swift's recipe expects.
        return {"infer_request": infer_request, "response_loss_mask": [1] * len(response_choice.token_ids or ())}


@dataclass
class _Episode:
    env: Env
    rewards: list[float] = field(default_factory=list)
    observation: str | None = None


class GYMScheduler(MultiTurnScheduler):
    """Each trajectory plays an environment of its own: the row's `env_config.name`, or else --gym_env."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gym_env_name, self._episodes = kwargs.get("gym_env"), dict[Any, _Episode]()

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        for request in requests:
            config = structured(request.data_dict.get("env_config") or {}, "env_config", dict)
            episode = self._episodes[request.uuid] = _Episode(self._create_env(config))
            observation, _, system = await awaited(episode.env.reset(request))
            turns = [("system", system), ("user", observation)][not system :]
            request.messages = [{"role": role, "content": content} for role, content in turns]

    async def on_turn_end(
        self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int
    ) -> dict[str, Any]:
        episode = self._episodes[infer_request.uuid]
        episode.observation, reward, is_done, info = await awaited(episode.env.step(deepcopy(infer_request.messages)))
        episode.rewards.append(float(reward))
        infos = {"total_reward": sum(episode.rewards), "step_rewards": episode.rewards, "gym_done": is_done}
        return {"done": is_done, "rollout_infos": infos | {"gym_info": info}}

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        if (observation := self._episodes[infer_request.uuid].observation) is not None:
            infer_request.messages.append({"role": "user", "content": observation})
        return {"infer_request": infer_request}

    async def on_trajectory_end(self, infer_request: RolloutInferRequest) -> None:
        if episode := self._episodes.pop(infer_request.uuid, None):
            try:
                await awaited(episode.env.close())
            except Exception as error:  # its episode is over, and as good as any other
                get_logger().warning("%s did not close: %r", type(episode.env).__name__, error)

    def _create_env(self, env_config: dict[str, Any]) -> Env:
        return registered_env(env_config.get("name") or self.gym_env_name)(env_config)


class OpenEnvScheduler(GYMScheduler):
    """Here so that plugin files that extend it can be imported."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise UserError("OpenEnv is not supported. Wrap its client in an Env, and give that as --gym_env.")


multi_turns |= {
    "math_tip_trick": MathTipsScheduler,
    "thinking_tips_scheduler": ThinkingModelTipsScheduler,
    "gym_scheduler": GYMScheduler,
    "openenv_scheduler": OpenEnvScheduler,
}
