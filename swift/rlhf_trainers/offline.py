"""What SFT and DPO share: each step is the next rows of the dataset, and evaluation is the same loss."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from swift.dataset.rows import MAX_DROPPED_SHARE
from swift.model.loading import ModelSource, context_length
from swift.rl_core.data import OnPolicySample
from swift.rlhf_trainers.base import SampleTrainer
from swift.rollout.prompts import PromptEncoder
from swift.trainers.metrics import Metrics


class OfflineTrainer(SampleTrainer):
    encoder_class: type[PromptEncoder] = PromptEncoder

    def prepare_data(
        self, model: ModelSource, train_dataset: Iterable[Any], eval_dataset: Iterable[Any] | None
    ) -> None:
        self.report_idle("There is no teacher.", "teacher_deepspeed")
        self.read_rows(train_dataset, eval_dataset)
        truncation, context = self.template.truncation_strategy or "delete", context_length(model.config)
        tolerance = 0 if getattr(self.args, "strict", False) else MAX_DROPPED_SHARE
        encoder = self.encoder_class(self.template, OnPolicySample, truncation, 0, context, tolerance=tolerance)
        if self.objective == "SFT":  # DPO's last_round trains every reply from where the dialogues diverge
            encoder.loss_scale = self.args.loss_scale
        self.check_rows(encoder)

    @abstractmethod
    def losses(self, samples: list[Any], metrics: Metrics) -> Iterator[Tensor]:
        """The shares of the samples' mean loss, a pass at a time. `samples` are as the encoder gives them."""

    def accumulate_gradients(self) -> None:
        self.backward(self.next_samples(self.step_size, with_reply=True))

    def backward(self, samples: list[Any]) -> None:
        with self.policy.prepacked():
            for loss in self.losses(samples, self.metrics):
                with self.metrics.timing("update"):
                    self.backend.backward(loss)
        self.world.gather(None)  # where the others learn of a failure or a signal before they step

    def measure_validation(self, metrics: Metrics) -> None:
        with self.policy.prepacked():
            for _, samples in self.validation_batches(1):
                list(self.losses(samples, metrics))
