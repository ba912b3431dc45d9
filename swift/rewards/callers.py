"""Each kind of reward behind one call, and what each is given."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from swift.model.loading import ModelSource, context_length, is_classifier, obtain, processor_of
from swift.rewards.orm import ORM, orms
from swift.rewards.rm_plugin import DefaultRMPlugin, GenRMPlugin, rm_plugins
from swift.rl_core.data import OnPolicySample
from swift.template import Template, get_template
from swift.utils.errors import UserError, registered
from swift.utils.logger import get_logger

RewardLike = str | Callable[..., Any]


@dataclass
class CallContext:
    """What a reward gets beside the samples, and what it logs as TRL's do."""

    trainer_state: Any
    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: dict[str, Sequence[Any]] = field(default_factory=dict)


class FunctionReward:
    """A class gets ms-swift's arguments, and any other callable gets TRL's."""

    def __init__(self, reward: RewardLike, config: Any, has_text_prompts: bool = False) -> None:
        function: Any = registered(reward, orms, "reward_funcs", "orms") if isinstance(reward, str) else reward
        self._takes_text = isinstance(function, type | ORM)
        if isinstance(function, type):
            function = function(args=config) if inspect.signature(function).parameters else function()
        self.function, named = function, function.func if isinstance(function, partial) else function
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self.flag_value = reward if isinstance(reward, str) else None
        # TRL's own rewards take only messages.
        self._has_text_prompts = has_text_prompts and not str(getattr(named, "__module__", "")).startswith("trl.")
        if not (self._takes_text or self._has_text_prompts):
            get_logger().info("The reward %s gets each completion as a list of messages, as in TRL.", self.name)
        parameters = list(inspect.signature(function).parameters.values())[int(self._takes_text) :]
        keywords = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._required = [p.name for p in keywords if p.default is p.empty]
        self._owed = set(self._required)
        self._accepted = None if any(p.kind == p.VAR_KEYWORD for p in parameters) else {p.name for p in keywords}

    def check_columns(self, sample: OnPolicySample) -> None:
        available = self._arguments([sample], CallContext(None))
        self._owed |= set(available)
        for name in self._required:
            if name not in available:
                raise UserError(
                    f"The reward {self.name} needs the column {name}, which no checked row of {sample.get_tag()} has. "
                    f"It can be given {', '.join(available)}. "
                    f'To rename a column, give --columns \'{{"yours": "{name}"}}\'.'
                )

    def __call__(self, samples: Sequence[OnPolicySample], context: CallContext) -> Any:
        # A column that only other rows have is still owed to the function.
        arguments = {name: [None] * len(samples) for name in self._owed} | self._arguments(samples, context)
        if self._accepted is not None:
            arguments = {name: value for name, value in arguments.items() if name in self._accepted}
        texts = [[sample.messages[-1]["content"] for sample in samples]] if self._takes_text else []
        return self.function(*texts, **arguments)

    def _arguments(self, samples: Sequence[OnPolicySample], context: CallContext) -> dict[str, Any]:
        rows = [sample.to_reward_row() for sample in samples]
        names = dict.fromkeys(name for row in rows for name in row if name != "completions")
        arguments = {name: [row.get(name) for row in rows] for name in names} | {"trainer_state": context.trainer_state}
        if self._takes_text:
            by_output = (
                [*(row | {"messages": messages} for messages in sample.earlier_dialogues), row]
                for sample, row in zip(samples, rows, strict=True)
            )
            return arguments | {"trajectory_inputs": {own[0]["request_id"]: own for own in by_output}}
        # TRL hands over text if the dataset's prompt column is text, and lists of messages otherwise.
        as_text = self._has_text_prompts
        return arguments | {
            "prompts": [
                row.get("prompt") if as_text else s.messages[: s.first_reply]
                for s, row in zip(samples, rows, strict=True)
            ],
            "completions": [s.messages[-1]["content"] if as_text else s.messages[s.first_reply :] for s in samples],
            "completion_ids": [sample.completion_ids for sample in samples],
            "log_metric": lambda name, value: context.metrics.append((name, float(value))),
            "log_extra": context.columns.__setitem__,
        }


class ModelReward:
    """A reward model and its plugin. It is checked when it is made, and can be called once it is loaded."""

    def __init__(self, source: ModelSource, plugin: str, template: Template | None) -> None:
        self._source, self._plugin_class = source, registered(plugin, rm_plugins, "reward_model_plugin", "rm_plugins")
        self._template = template or get_template(processor_of(source))
        self.name = Path(str(source.name_or_path)).name or "reward_model"
        self.flag_value = str(source.name_or_path)
        classifies = is_classifier(source)
        if self._plugin_class is (GenRMPlugin if classifies else DefaultRMPlugin):
            raise UserError(
                f"The reward model {self.name} is {'a' if classifies else 'no'} sequence classifier. "
                f"Give --reward_model_plugin {'default' if classifies else 'genrm'}."
            )

    @property
    def sees_images(self) -> bool:
        return bool(self._template.picture_reader) and self._plugin_class is not DefaultRMPlugin

    def load(self, device: torch.device) -> None:
        model, template = obtain(self._source, device).eval(), self._template
        config: Any = model.config
        # A classifier reads the last token that is not its padding, so that must not be what ends a dialogue.
        if getattr(config, "pad_token_id", None) is None:
            choices = (template.tokenizer.pad_token_id, *range(len(template.stop_ids) + 1))
            config.pad_token_id = next(token for token in choices if token not in (None, *template.stop_ids))
        template.tokenizer.pad_token_id = config.pad_token_id
        template = replace(template, max_length=template.max_length or context_length(config))
        self._plugin = self._plugin_class(model=model, template=template)

    def __call__(self, samples: Sequence[OnPolicySample], context: CallContext) -> Any:
        takes_more = any(p.kind == p.VAR_KEYWORD for p in inspect.signature(self._plugin).parameters.values())
        more = {"trainer_state": context.trainer_state} if takes_more else {}
        return self._plugin([deepcopy(sample.to_reward_row()) for sample in samples], **more)
