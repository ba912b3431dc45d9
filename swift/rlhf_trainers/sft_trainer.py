"""SFT: cross-entropy on the dataset's replies."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from swift.arguments import SftConfig
from swift.model.adapters import lora_dropout
from swift.model.head import is_likeliest
from swift.model.loading import ModelSource
from swift.rl_core.data import OnPolicySample
from swift.rlhf_trainers.base import template_for
from swift.rlhf_trainers.offline import OfflineTrainer
from swift.rlhf_trainers.utils import encode_response
from swift.template import Template
from swift.trainers.metrics import Metrics


class SftTrainer(OfflineTrainer):
    """Trains `model`, a transformers or peft model, in place."""

    objective = "SFT"

    def __init__(
        self,
        model: ModelSource,
        *,
        args: SftConfig,
        train_dataset: Iterable[Any],
        eval_dataset: Iterable[Any] | None = None,
        template: Template | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        super().__init__(args, template_for(model, template), callbacks, can_evaluate=eval_dataset is not None)
        self.prepare_data(model, train_dataset, eval_dataset)
        self.choose_best_metric(["loss", "token_acc"])
        if not args.dry_run:
            self.prepare_policy(model)
            self.prepare_training()

    def backward(self, samples: list[OnPolicySample]) -> None:
        with lora_dropout(self.model):
            super().backward(samples)

    def losses(self, samples: list[OnPolicySample], metrics: Metrics) -> Iterator[Tensor]:
        for sample in samples:
            encode_response(sample, self.template, self.args.loss_scale)
        step_tokens = max(1, sum(sample.trained_count for sample in samples))
        for part, inputs in self.passes.over(samples):
            with metrics.timing("update"):
                scores = self.backend.module(**inputs, statistic=is_likeliest)
            tokens = part.weight * len(scores.values)
            metrics.add("loss", -part.weight * scores.logprobs.sum(), tokens)
            metrics.add("token_acc", part.weight * scores.statistics.sum(), tokens)
            yield self.passes.loss(part, -scores.values.sum() / step_tokens, scores, step_tokens, metrics)
