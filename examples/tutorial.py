"""The tutorial's task: answer a question about a pet with one word, in <answer></answer>.

Run as a script, this file writes the data. Loaded as a plugin, it registers the reward.
"""

import json
import random
import sys
from pathlib import Path

from quickstart.task import make_row

from swift.rewards import ORM, orms


def tagged(word: str) -> str:
    return f"<answer>{word}</answer>"


class Right(ORM):
    def __call__(self, completions, solution, **kwargs):
        return [float(text.lower() == tagged(gold).lower()) for text, gold in zip(completions, solution, strict=True)]


orms["right"] = Right

if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), random.Random(0)
    rows = list({row["query"]: row for row in (make_row(rng) for _ in range(800))}.values())  # none twice
    examples = [row | {"response": tagged(row["solution"])} for row in rows[500:516]]
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in {"test": rows[:50], "train": rows[50:500], "examples": examples}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
