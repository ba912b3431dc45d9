"""A task that a small model learns in minutes: answer a question about a pet with the one word that matters.

Run as a script, this file writes the data. Loaded as a plugin, it registers the reward.
"""

import json
import random
import re
import sys
from pathlib import Path

from swift.rewards import ORM, orms

FACTS = {
    "owner": ["Mia", "Omar", "Lena", "Ravi", "Sofia", "Tom", "Hana", "Leo"],
    "colour": ["black", "white", "brown", "grey", "golden", "red"],
    "animal": ["cat", "dog", "rabbit", "horse", "parrot", "goat"],
    "place": ["garden", "kitchen", "barn", "attic", "garage", "cellar"],
}
QUESTIONS = {
    "owner": "Who owns the {animal}?",
    "colour": "What colour is the {animal}?",
    "animal": "Which animal does {owner} have?",
    "place": "Where does the {animal} sleep?",
}


class JustTheAnswer(ORM):
    """1 for the right word alone, 1/n for the right word among n, and 0 without it."""

    def __call__(self, completions, solution, **kwargs):
        replies = [re.findall(r"\w+", text.lower()) for text in completions]
        return [1 / len(words) if gold.lower() in words else 0.0 for words, gold in zip(replies, solution, strict=True)]


orms["just_the_answer"] = JustTheAnswer


def make_row(rng: random.Random) -> dict[str, str]:
    facts = {name: rng.choice(values) for name, values in FACTS.items()}
    asked = rng.choice(list(QUESTIONS))
    text = "{owner} has a {colour} {animal} that sleeps in the {place}. " + QUESTIONS[asked]
    return {"query": text.format(**facts), "solution": facts[asked]}


if __name__ == "__main__":
    path, rng = Path(sys.argv[1]), random.Random(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(make_row(rng)) + "\n" for _ in range(400)))
