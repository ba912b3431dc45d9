"""The built-in environment, under ms-swift's name and import path."""

from typing import Any

from swift.rewards.orm import MathAccuracy
from swift.rl_core.interaction import Env, envs
from swift.rl_core.requests import Messages, RolloutInferRequest
from swift.utils.errors import registered

__all__ = ["Env", "SimpleMathEnv", "envs"]

RETRY = "That answer is wrong. Check your work carefully, and answer again."


class SimpleMathEnv(Env):
    """Asks the row's problem until the answer is right."""

    async def reset(self, config: RolloutInferRequest) -> tuple[str, dict[str, Any], str]:
        self._solution = config.data_dict["solution"]
        system = "Reason inside <think> </think> tags, then put the answer inside <answer> </answer> tags."
        return config.data_dict.get("problem") or config.messages[-1]["content"], {}, system

    async def step(self, action: Messages) -> tuple[str, float, bool, dict[str, Any]]:
        is_right = MathAccuracy()([action[-1]["content"]], [self._solution])[0] == 1
        return RETRY, float(is_right), is_right, {}


def registered_env(name: str | None) -> Any:
    return registered(str(name), envs, "gym_env", "envs")


envs["math_env"] = SimpleMathEnv
