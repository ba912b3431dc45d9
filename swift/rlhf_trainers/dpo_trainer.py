"""DPO: the policy raises a chosen reply over a rejected one, relative to a reference."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from swift.arguments import DPOConfig
from swift.model.loading import ModelSource
from swift.rl_core.data import OnPolicySample
from swift.rl_core.preferences import PREFERENCE_LOSSES, Pairs, response_logps
from swift.rl_core.tree import common_prefix_length
from swift.rlhf_trainers.advisors import check_advisor
from swift.rlhf_trainers.base import template_for
from swift.rlhf_trainers.offline import OfflineTrainer
from swift.rlhf_trainers.reference import ReferenceMixin
from swift.rlhf_trainers.utils import encode_response
from swift.rollout.pairs import PairEncoder
from swift.template import Template
from swift.trainers.metrics import Metrics


class DPOTrainer(ReferenceMixin, OfflineTrainer):
    """Trains `model`, a transformers or peft model, in place. The reference is chosen as it is for GRPOTrainer."""

    objective = "DPO"
    encoder_class = PairEncoder
    args: DPOConfig

    def __init__(
        self,
        model: ModelSource,
        ref_model: ModelSource | None = None,
        *,
        args: DPOConfig,
        train_dataset: Iterable[Any],
        eval_dataset: Iterable[Any] | None = None,
        template: Template | None = None,
        callbacks: Sequence[Any] = (),
        ref_adapter_name: str | None = None,
    ) -> None:
        super().__init__(args, template_for(model, template), callbacks, can_evaluate=eval_dataset is not None)
        self.ref_adapter_name = ref_adapter_name
        self.prepare_data(model, train_dataset, eval_dataset)
        check_advisor(ref_model, "reference", self.template, model)
        self.choose_best_metric(["loss", "rewards/accuracies", "rewards/margins"])
        if not args.dry_run:
            with self.taking_reference(model, ref_model):
                self.prepare_policy(model)
            self.prepare_training()

    def losses(self, samples: list[OnPolicySample], metrics: Metrics) -> Iterator[Tensor]:
        args = self.args
        sides = list(zip(samples[::2], samples[1::2], strict=True))
        for pair in sides:
            parting = common_prefix_length(*(side.messages for side in pair)) if args.loss_scale == "last_round" else 0
            for side in pair:
                encode_response(side, self.template, "default", first_trained=parting)
        counts_P2 = torch.tensor([[side.trained_count for side in pair] for pair in sides])
        chosen_tokens, step_tokens = int(counts_P2[:, 0].sum()), int(counts_P2.sum())
        # As one sample, a pair is never parted between passes or processes.
        pairs = [replace(rejected, branches=[*chosen.sequences, *rejected.branches]) for chosen, rejected in sides]
        reference = self.logprobs(pairs, self.reference, "reference", metrics)
        for part, inputs in self.passes.over(pairs):
            with metrics.timing("update"):
                scores = self.backend.module(**inputs)
            lengths_P2 = counts_P2[part.indices].to(self.device)
            reference_N = torch.cat([reference[index] for index in part.indices]).to(self.device)
            logps_P2, ratios_P2 = (
                response_logps(values_N, lengths_P2, args.ld_alpha)
                for values_N in (scores.logprobs, scores.values - reference_N)
            )
            losses_P = PREFERENCE_LOSSES[args.loss_type](Pairs(*ratios_P2.T, *lengths_P2.T), args)
            nll = -response_logps(scores.values, lengths_P2)[:, 0].sum() / max(1, chosen_tokens)
            loss = losses_P.sum() / len(pairs) + args.rpo_alpha * nll
            if part.weight:
                metrics.add("loss", loss.detach() * len(pairs), len(losses_P))
                metrics.add("nll_loss", nll.detach() * chosen_tokens, lengths_P2[:, 0].sum())
                metrics.add_all(_pair_metrics(args.beta * ratios_P2.detach(), logps_P2), len(losses_P))
            yield self.passes.loss(part, loss, scores, max(1, step_tokens), metrics)


def _pair_metrics(rewards_P2: Tensor, logps_P2: Tensor) -> dict[str, Tensor]:
    margins_P = rewards_P2[:, 0] - rewards_P2[:, 1]
    return {
        **dict(zip(("rewards/chosen", "rewards/rejected"), rewards_P2.mean(0), strict=True)),
        **dict(zip(("logps/chosen", "logps/rejected"), logps_P2.mean(0), strict=True)),
        "rewards/margins": margins_P.mean(),
        "rewards/accuracies": (margins_P > 0).float().mean(),
    }
