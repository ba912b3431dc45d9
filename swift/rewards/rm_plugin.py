"""How a reward model turns dialogues into scores. A plugin is called with each sample's `to_reward_row()`."""

import re
from statistics import fmean
from typing import Any

import torch

from swift.infer_engine import RequestConfig, TransformersEngine
from swift.rl_core.packing import pack_rows
from swift.rl_core.pictures import IMAGE_TAG
from swift.rl_core.requests import ChatCompletionResponse, Messages
from swift.template import Template
from swift.utils.tensors import to_device

CLASSIFIER_TOKENS = 8192  # in one pass


class DefaultRMPlugin:
    """A classifier's first logit."""

    def __init__(self, model: Any, template: Template) -> None:
        self.model, self.template = model, template

    @torch.no_grad()
    def __call__(self, inputs: list[dict[str, Any]], **kwargs: Any) -> Any:
        encoded, scores = [self.template.encode(row) for row in inputs], torch.zeros(len(inputs))
        for indices in pack_rows([one["input_ids"] for one in encoded], CLASSIFIER_TOKENS):
            batch = to_device(self.template.data_collator([encoded[index] for index in indices]), self.model.device)
            scores[indices] = self.model(**batch).logits[:, 0].float().cpu()
        return scores


class GenRMPlugin(DefaultRMPlugin):
    """A language model as the judge. A verdict without `Reward: x` leaves the sample unscored."""

    system = (
        "You grade the assistant's last reply in a conversation, for being correct, complete and helpful. Give your "
        "reasons briefly. Then end with the line `Reward: x`, where x is a number from 0 (worst) to 1 (best)."
    )

    def __init__(self, model: Any, template: Template) -> None:
        super().__init__(model, template)
        self.engine = TransformersEngine(model, template=template)
        self.request_config = RequestConfig(temperature=0)

    def __call__(self, inputs: list[dict[str, Any]], **kwargs: Any) -> Any:
        return self.compute_rewards(self.engine.infer(self.prepare_rm_inputs(inputs), self.request_config))

    def prepare_rm_inputs(self, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The judge reads each dialogue as one text, so that it does not take the assistant's part for its own."""
        return [self._as_request(row) for row in inputs]

    def _as_request(self, row: dict[str, Any]) -> dict[str, Any]:
        text, images = (
            self.messages_to_query(row["messages"]),
            row.get("images", []) if self.template.picture_reader else [],
        )
        if images:  # a completion may have written tags of its own
            text = "[image]".join(text.rsplit(IMAGE_TAG, text.count(IMAGE_TAG) - len(images)))
        return {
            "messages": [{"role": "system", "content": self.system}, {"role": "user", "content": text}],
            "images": images,
        }

    def compute_rewards(self, results: list[ChatCompletionResponse]) -> list[float | None]:
        """The mean of each request's verdicts, of which there are several if `request_config.n` is raised."""
        verdicts = [[self.extract_reward(choice.message.content) for choice in result.choices] for result in results]
        readable = [[score for score in scores if score is not None] for scores in verdicts]
        return [fmean(scores) if scores else None for scores in readable]

    @staticmethod
    def extract_reward(verdict: str) -> float | None:
        """The last one counts, because a judge may quote a completion that has written its own."""
        found = re.findall(r"Reward\**:[\s*]*([-+]?\d*\.?\d+(?:[eE][-+]?\d\d?)?)(\s*[/%])?", verdict)
        return float(found[-1][0]) if found and not found[-1][1] else None

    @staticmethod
    def messages_to_query(messages: Messages) -> str:
        return "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in messages)


rm_plugins: dict[str, Any] = {"default": DefaultRMPlugin, "genrm": GenRMPlugin}
