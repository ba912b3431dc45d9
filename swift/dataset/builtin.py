"""The public datasets that ms-swift's GRPO and GKD examples name, under their ids on both hubs."""

import json
from typing import Any

from swift.dataset.messages import structured
from swift.dataset.preprocessors import Preprocessed, ResponsePreprocessor
from swift.dataset.registry import DatasetMeta, SubsetDataset, register_dataset

_THINK_THEN_ANSWER = "Reason inside <think> </think> tags, then put {} inside <answer> </answer> tags"


class Countdown(ResponsePreprocessor):
    def preprocess(self, row: dict[str, Any]) -> Preprocessed:
        query = (
            f"Write an expression that equals {row['target']} from the numbers {row['nums']}. Use each number exactly "
            f"once, with + - * / and brackets. {_THINK_THEN_ANSWER.format('the expression')}, as in "
            "<answer> (8 - 2) * 5 </answer>."
        )
        return super().preprocess(row | {"query": query, "response": None})


class ClevrCounting(ResponsePreprocessor):
    def preprocess(self, row: dict[str, Any]) -> Preprocessed:
        return super().preprocess(row | {"query": f"{row['query']} {_THINK_THEN_ANSWER.format('the number')}."})


class FunctionCalls(ResponsePreprocessor):
    def preprocess(self, row: dict[str, Any]) -> Preprocessed:
        calls = [{"role": "tool_call", "content": call} for call in structured(row["answers"], "answers", list)]
        return row | {"messages": [{"role": "user", "content": row["query"]}, *calls]}


class FirstCallAsAction(ResponsePreprocessor):
    """In the ReAct form that the react_format and toolbench rewards read."""

    def preprocess(self, row: dict[str, Any]) -> Preprocessed:
        call = structured(row["answers"], "answers", list)[0]
        action = f"Action: {call['name']}\nAction Input: {json.dumps(call['arguments'], ensure_ascii=False)}"
        return super().preprocess(row | {"response": action, "solution": action})


for _meta in [
    DatasetMeta("modelscope/gsm8k", "openai/gsm8k", subsets=["main"]),
    DatasetMeta("AI-ModelScope/MATH-lighteval", "DigitalLearningGmbH/MATH-lighteval"),
    DatasetMeta("open-r1/DAPO-Math-17k-Processed", "open-r1/DAPO-Math-17k-Processed", subsets=["all"]),
    DatasetMeta("AI-ModelScope/alpaca-gpt4-data-en", "vicgalle/alpaca-gpt4"),
    DatasetMeta("zouxuhong/Countdown-Tasks-3to4", "Jiayi-Pan/Countdown-Tasks-3to4", preprocess_func=Countdown()),
    DatasetMeta("AI-ModelScope/clevr_cogen_a_train", "leonardPKU/clevr_cogen_a_train", preprocess_func=ClevrCounting()),
    DatasetMeta(
        "LLM-Research/xlam-function-calling-60k",
        "Salesforce/xlam-function-calling-60k",
        subsets=[
            SubsetDataset("default", preprocess_func=FunctionCalls()),
            SubsetDataset("grpo", preprocess_func=FirstCallAsAction()),
        ],
    ),
]:
    register_dataset(_meta)
