"""A small game: a coin is hidden under one of six cups, and may or may not move. Name its cup in each round.

Run as a script, this file writes the data. Loaded as a plugin, it registers the environment.
"""

import json
import random
import re
import sys
from pathlib import Path

from swift.rollout.gym_env import Env, envs

CUPS = ["red", "green", "blue", "yellow", "white", "black"]
ROUNDS = 3
QUESTION = "Which cup is the coin under?"


class Cups(Env):
    """A round earns 1 for the right colour alone, and 1/n for it among n words. A miss ends the game."""

    async def reset(self, config):
        self.dice, self.rounds = random.Random(self.env_config["seed"]), 0
        self.cup = self.dice.choice(CUPS)
        return f"I hide a coin under the {self.cup} cup. {QUESTION}", {}, "Answer briefly."

    async def step(self, action):
        words, self.rounds = re.findall(r"\w+", action[-1]["content"].lower()), self.rounds + 1
        if self.cup not in words:
            return "", 0.0, True, {}
        other = self.dice.choice([cup for cup in CUPS if cup != self.cup])
        if self.dice.random() < 0.5:
            self.cup, news = other, f"I move the coin to the {other} cup."
        else:  # the answer is then in an earlier turn
            news = f"I only tap the {other} cup."
        return f"{news} {QUESTION}", 1 / len(words), self.rounds == ROUNDS, {}


envs["cups"] = Cups

if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"query": "Play.", "env_config": {"seed": n}}) + "\n" for n in range(400)))
