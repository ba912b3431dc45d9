"""A plugin: two rewards for `--reward_funcs` and a dataset for `--dataset`. Give it as `--external_plugins`."""

import re

from swift.dataset import DatasetMeta, ResponsePreprocessor, register_dataset
from swift.rewards import ORM, orms

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def last_number(text):
    found = NUMBER.findall(str(text))
    return float(found[-1].replace(",", "")) if found else None


class LastNumber(ORM):
    """A class gets the completions as text, and the dataset's columns by name. None leaves a sample unscored."""

    def __call__(self, completions, solution, **kwargs):
        pairs = zip(map(last_number, completions), map(last_number, solution), strict=True)
        return [None if wanted is None else float(given == wanted) for given, wanted in pairs]


def finished(is_truncated, **kwargs):
    """A function gets TRL's arguments, and the same columns."""
    return [float(not was_cut) for was_cut in is_truncated]


class WithSolution(ResponsePreprocessor):
    def preprocess(self, row):
        hint = f"{row['query']}\n\nHere is a correct solution:\n{row['response']}\n\nNow solve it in your own words."
        return super().preprocess(row | {"teacher_prompt": hint})


orms["last_number"], orms["finished"] = LastNumber, finished
register_dataset(
    DatasetMeta(
        dataset_name="hinted_maths", hf_dataset_id="DigitalLearningGmbH/MATH-lighteval", preprocess_func=WithSolution()
    )
)
