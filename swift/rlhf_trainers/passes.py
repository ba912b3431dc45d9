"""Running samples through a model, shared out among processes and re-packed into forward passes.

How they are split never changes a result.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from swift.arguments import TrainerConfig
from swift.model.device import get_available_memory
from swift.model.policy import Scored
from swift.parallel.world import World
from swift.rl_core.data import OnPolicySample
from swift.rl_core.packing import distinct_tokens, group_indices, in_order, pack_rows, pack_trees, share_out
from swift.rl_core.tree import Indices, get_sort_key
from swift.rlhf_trainers.utils import ModelInputs, as_one_sequence, collate
from swift.template import Template
from swift.trainers.metrics import Metrics

BUDGET_PER_PADDED_TOKEN = 1.25  # the quarter on top is paid for by holding no logits
ENOUGH_TOKENS = {"cpu": 1024, "cuda": 16384}  # to keep the device busy; more would only take memory
ACTIVATION_SHARE = 0.6  # of a GPU's available memory; the rest is for the head's chunks and for fragmentation
CHECKPOINTED_TOKEN_BUDGET = 2048  # with gradient checkpointing, these cost less than one row's dense logits


class Pass(NamedTuple):
    indices: list[int]
    weight: int  # 0 if it repeats a sample only to keep this process in step with the others
    others_have_pictures: bool


@dataclass
class Passes:
    args: TrainerConfig
    template: Template
    device: torch.device
    world: World
    shares_prefixes: bool
    in_lockstep: bool  # whether a pass is a collective
    router_loss_weight: float = 0.0
    are_shared_out: bool = True
    budget_factor: int = 1
    token_bytes: int = 0  # of a token's activations in the update
    gradient_bytes: int = 0  # that the update allocates whatever its size

    def own(self) -> "Passes":
        """For samples that are this process's to run, all of them."""
        return replace(self, are_shared_out=False)

    def split(self, samples: Sequence[OnPolicySample]) -> list[Pass]:
        sequences, group_ids = (
            [as_one_sequence(s, self.shares_prefixes) for s in samples],
            [s.prompt_id for s in samples],
        )
        share = self._share(sequences, group_ids) if self.are_shared_out else list(range(len(samples)))
        own, budget = [sequences[index] for index in share], self._budget(sequences, group_ids)
        packed = (
            pack_trees(own, [group_ids[i] for i in share], budget) if self.shares_prefixes else pack_rows(own, budget)
        )
        parts = [[share[place] for place in places] for places in packed]
        count, has_pictures = len(parts), False
        if self.in_lockstep:
            seen = self.world.gather((count, any(one.pictures for index in share for one in samples[index].sequences)))
            count, has_pictures = (max(column) for column in zip(*seen, strict=True))
        shortest = sorted(range(len(samples)), key=lambda index: len(sequences[index]))[:1]
        padding = [Pass(shortest, 0, has_pictures)] * (count - len(parts))
        return [Pass(indices, 1, has_pictures) for indices in parts] + padding

    def inputs(self, samples: Sequence[OnPolicySample], part: Pass) -> ModelInputs:
        model_inputs = collate([samples[index] for index in part.indices], self.template, self.device)
        with_router_loss = bool(self.router_loss_weight) and torch.is_grad_enabled()
        return model_inputs | {"others_have_pictures": part.others_have_pictures, "with_router_loss": with_router_loss}

    def over(self, samples: Sequence[OnPolicySample]) -> Iterator[tuple[Pass, ModelInputs]]:
        return ((part, self.inputs(samples, part)) for part in self.split(samples))

    @torch.no_grad()
    def by_sample(self, samples: Sequence[OnPolicySample], run: Callable[[ModelInputs], Tensor]) -> list[Tensor]:
        """`run` gives something for each trained token of a pass. This gives each sample its part of that."""
        results = [(part, run(model_inputs)) for part, model_inputs in self.over(samples)]
        kept = [(part.indices, values) for part, values in results if part.weight]
        kept = [one for own in self.world.gather(kept) for one in own] if self.are_shared_out else kept
        counts = [sample.trained_count for sample in samples]
        return in_order(
            [indices for indices, _ in kept], [values.split([counts[i] for i in indices]) for indices, values in kept]
        )

    def loss(self, part: Pass, own_loss: Tensor, scores: Scored, step_tokens: int, metrics: Metrics) -> Tensor:
        """What to backpropagate. The router's loss counts by the pass's share of the trained tokens."""
        if part.weight:
            metrics.add_per_step("tokens/computed", scores.tokens_computed)
            metrics.add_per_step("tokens/unshared", scores.tokens_unshared)
        if scores.router_loss is not None:
            tokens = part.weight * len(scores.values)
            metrics.add("router_aux_loss", scores.router_loss.detach() * tokens, tokens)
            own_loss = own_loss + self.router_loss_weight * scores.router_loss * len(scores.values) / step_tokens
        return part.weight * own_loss

    def _share(self, sequences: list[Indices], group_ids: list[str]) -> list[int]:
        def tokens(members: list[int]) -> int:
            own = [sequences[index] for index in members]
            return distinct_tokens(own) if self.shares_prefixes else sum(map(len, own))

        return share_out(group_indices(group_ids), tokens, self.world.size)[self.world.rank]

    def _budget(self, sequences: list[Indices], group_ids: list[str]) -> int:
        args, longest = self.args, max(map(len, sequences), default=0)
        if args.max_tokens_per_pass:
            return args.max_tokens_per_pass
        groups = (sorted((sequences[i] for i in members), key=get_sort_key) for members in group_indices(group_ids))
        largest_group = max(map(distinct_tokens, groups), default=0) if self.shares_prefixes else longest
        useful = max(largest_group, ENOUGH_TOKENS[self.device.type])
        if self.device.type == "cuda":
            return fit_token_budget(useful, get_available_memory(self.device) - self.gradient_bytes, self.token_bytes)
        rows = max(args.per_device_train_batch_size, 2 if self.shares_prefixes else 1)
        budget = min(int(BUDGET_PER_PADDED_TOKEN * rows * longest), useful)
        return max(self.budget_factor * budget, CHECKPOINTED_TOKEN_BUDGET if args.gradient_checkpointing else 0)


def fit_token_budget(useful_tokens: int, available_bytes: int, token_bytes: int) -> int:
    """Where memory binds, return a multiple of 512, so that a small change in it leaves the passes as they are."""
    return min(useful_tokens, max(int(ACTIVATION_SHARE * available_bytes) // token_bytes // 512, 1) * 512)
