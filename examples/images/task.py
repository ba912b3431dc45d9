"""A task that only looking can solve: name a disc's colour, which the question does not ask for, and nothing else.

Run as a script, this file writes the data. Loaded as a plugin, it registers the reward.
"""

import json
import random
import re
import sys
from pathlib import Path

from PIL import Image, ImageDraw

from swift.rewards import ORM, orms

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]


class JustTheColour(ORM):
    """1 for the disc's colour alone, 1/n for it among n words, and 0 without it. Guessing earns a sixth at best."""

    def __call__(self, completions, solution, **kwargs):
        replies = [re.findall(r"\w+", text.lower()) for text in completions]
        return [1 / len(words) if colour in words else 0.0 for words, colour in zip(replies, solution, strict=True)]


orms["just_the_colour"] = JustTheColour


def make_row(path: Path, rng: random.Random) -> dict[str, object]:
    image, colour = Image.new("RGB", (256, 256), "white"), rng.choice(COLOURS)
    ImageDraw.Draw(image).circle([rng.randint(70, 186) for _ in "xy"], rng.randint(30, 70), colour)
    image.save(path)
    return {"query": "<image>What do you see?", "images": [path.name], "solution": colour}


if __name__ == "__main__":
    path, rng = Path(sys.argv[1]), random.Random(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(make_row(path.with_name(f"{n}.png"), rng)) + "\n" for n in range(200)))
