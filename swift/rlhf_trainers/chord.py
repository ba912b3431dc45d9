"""CHORD: supervised rows mixed into each GRPO step, with a weight that follows a schedule."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from swift.arguments import GRPOConfig
from swift.dataset.row_sets import RowStream, as_rows
from swift.rl_core.losses import supervised_loss
from swift.rl_core.schedules import chord_mu
from swift.rlhf_trainers.passes import Passes
from swift.rlhf_trainers.utils import encode_response
from swift.rollout.prompts import PromptEncoder
from swift.trainers.backend import Backend
from swift.trainers.metrics import Metrics
from swift.utils.errors import UserError


class Chord:
    def __init__(
        self, dataset: Iterable[Any], args: GRPOConfig, encoder: PromptEncoder, max_steps: int, as_format1: bool
    ) -> None:
        if args.chord_mu_peak is None:
            raise UserError("--chord_sft_dataset needs --chord_mu_peak, the highest weight of the supervised loss.")
        rows, warmup = as_rows(dataset, "chord_sft_dataset", as_format1), args.chord_mu_warmup_steps
        decay = max_steps - warmup if args.chord_mu_decay_steps is None else args.chord_mu_decay_steps
        self._args, self._schedule = args, (args.chord_mu_peak, args.chord_mu_valley, warmup, decay)
        self._encoder = replace(encoder, with_teacher_view=False)
        self._encoder.check(rows, "CHORD", with_reply=True)
        self.stream = RowStream(rows, args.data_seed, args.dataset_shuffle)

    def mu(self, step: int) -> float:
        return chord_mu(step, *self._schedule)

    def backward(self, mu: float, backend: Backend, passes: Passes, metrics: Metrics) -> None:
        """Adds the gradient of `mu` times the mean loss over the next rows' response tokens."""
        args = self._args
        metrics.add("chord/mu", mu)
        if not mu:
            return
        batch_size = args.chord_sft_per_device_train_batch_size or args.per_device_train_batch_size
        count = batch_size * args.gradient_accumulation_steps * passes.world.size
        samples = self._encoder.draw(self.stream, count, 1, with_reply=True)
        for sample in samples:
            encode_response(sample, passes.template, args.loss_scale)
        step_tokens = max(1, sum(sample.trained_count for sample in samples))
        for part, model_inputs in replace(passes, router_loss_weight=0).over(samples):
            losses = part.weight * supervised_loss(
                backend.module(**model_inputs).values, args.chord_enable_phi_function
            )
            backend.backward(mu * losses.sum() / step_tokens)
            metrics.add("chord/sft_loss", losses.detach().sum(), part.weight * len(losses))
            metrics.add("loss", mu * losses.detach().sum() / step_tokens, 0)
