"""A GRPO run's rewards together: their weights and metrics, and the warnings when they teach nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from swift.arguments import GRPOConfig
from swift.arguments.objective_flags import RewardFlags
from swift.parallel.world import World
from swift.rewards.callers import CallContext, FunctionReward, ModelReward
from swift.rewards.orm import CosineReward, RepetitionPenalty, SoftOverlong
from swift.rewards.scoring import Reward, score
from swift.rl_core.advantages import Floats, gdpo_advantages, group_advantages, sample_std, scored, total_rewards
from swift.rl_core.data import GRPOSample, by_group
from swift.rl_core.evaluation import length_correlation, pass_rates, reported_ks
from swift.trainers.metrics import Metrics
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

ROLLOUTS_TO_WARN = 5
UNSCORED_ROLLOUTS_TO_STOP = 20


class RewardBoard:
    def __init__(self, rewards: list[Reward], args: RewardFlags, world: World, is_only_signal: bool) -> None:
        self._world = world
        self.rewards, self._args, self._is_only_signal = rewards, args, is_only_signal
        self._weights = args.reward_weights or [1.0] * len(rewards)
        if len(self._weights) != len(rewards):
            raise UserError(f"--reward_weights needs one weight for each of the {len(rewards)} rewards.")
        names = args.dynamic_sample_rewards if isinstance(args, GRPOConfig) and args.dynamic_sample else []
        self._compared_indices = [index for name in names for index in self._find_rewards(name)]
        self._rollouts = self._constant_rollouts = 0
        self._has_scored = np.zeros(len(rewards), dtype=bool)

    def load(self, device: torch.device) -> None:
        for reward in self.rewards:
            if isinstance(reward, ModelReward):
                reward.load(device)

    def score(self, samples: Sequence[GRPOSample], trainer_state: Any, metrics: Metrics) -> dict[str, Sequence[Any]]:
        """Gives each sample its rewards. Returns the columns for the log of completions."""
        if not self.rewards:
            return {}
        context = CallContext(trainer_state)

        def score_share(own: list[GRPOSample]) -> list[tuple[Floats, dict[str, Any]]]:
            scores_NF = score(self.rewards, own, context, self._args.reward_timeout)
            logged = [{name: v[i] for name, v in context.columns.items() if i < len(v)} for i in range(len(own))]
            return list(zip(scores_NF, logged, strict=True))

        with metrics.timing("rewards"):
            scores_by_sample, logged = zip(
                *self._world.shared_out(samples, by_group(samples), score_share), strict=True
            )
        rewards_NF, columns = (
            np.stack(scores_by_sample),
            {name: [own.get(name) for own in logged] for name in set().union(*logged)},
        )
        for sample, scores in zip(samples, rewards_NF.tolist(), strict=True):
            sample.rewards = [None if np.isnan(value) else value for value in scores]
        totals = self._totals(samples)
        stds = [sample_std(totals[members]) for members in by_group(samples)]
        metrics.add("reward", float(np.nansum(totals)), len(scored(totals)))
        metrics.add("reward_std", sum(stds), len(stds))
        metrics.add("frac_reward_zero_std", stds.count(0.0), len(stds))
        for reward, scores in zip(self.rewards, rewards_NF.T, strict=True):
            metrics.add(f"rewards/{reward.name}/mean", float(np.nansum(scores)), len(scored(scores)))
            metrics.add(f"rewards/{reward.name}/std", sample_std(scores))
            metrics.add(f"rewards/{reward.name}/unscored", int(np.isnan(scores).sum()), len(scores))
        lengths = np.array([sample.completion_length for sample in samples], dtype=float)
        if (correlation := length_correlation(totals, lengths, by_group(samples))) is not None:
            metrics.add("reward_length_correlation", correlation)
        for name, value in context.metrics:
            metrics.add(name, value)
        by_reward = {reward.name: column for reward, column in zip(self.rewards, rewards_NF.T.tolist(), strict=True)}
        return dict(sorted(columns.items())) | {"total_reward": totals.tolist()} | by_reward

    def pass_rates(self, samples: Sequence[GRPOSample], group_size: int) -> dict[int, list[float]]:
        """Each prompt's, by k. The first reward decides: a total would let a good format make up for a wrong answer."""
        if not self.rewards:
            return {}
        first = _rewards_NF(samples)[:, 0]
        return pass_rates(first, by_group(samples), self._args.pass_threshold, reported_ks(group_size))

    def varied(self, samples: Sequence[GRPOSample]) -> list[GRPOSample]:
        """The groups that dynamic sampling keeps: those that differ in the total and in a reward that it compares."""
        totals, compared = self._totals(samples), self._get_compared_scores(samples)
        return [
            samples[index]
            for members in by_group(samples)
            if sample_std(totals[members]) and any(sample_std(scores[members]) for scores in compared)
            for index in members
        ]

    def advantages(self, samples: Sequence[GRPOSample], penalties: Floats | float, args: GRPOConfig) -> Floats:
        group_ids = [sample.prompt_id for sample in samples]
        if args.scale_rewards == "gdpo":
            return gdpo_advantages(_rewards_NF(samples), self._weights, group_ids)
        totals = self._totals(samples) if self.rewards else np.zeros(len(samples))
        return group_advantages(totals - penalties, group_ids, args.scale_rewards, args.advantage_estimator)

    def watch(self, samples: Sequence[GRPOSample]) -> None:
        """Called with each rollout that is to be trained on."""
        if not self.rewards:
            return
        rewards_NF, log = _rewards_NF(samples), get_logger()
        self._rollouts += 1
        self._has_scored |= ~np.isnan(rewards_NF).all(axis=0)
        silent = ", ".join(reward.name for reward, has in zip(self.rewards, self._has_scored, strict=True) if not has)
        unscored = f"{silent} returned only None in {self._rollouts} rollouts, such as for {samples[0].row_origin}."
        if self._rollouts == UNSCORED_ROLLOUTS_TO_STOP and self._is_only_signal and not self._has_scored.any():
            raise UserError(f"Nothing has been scored: {unscored} Check the columns that it reads.")
        if self._rollouts == ROLLOUTS_TO_WARN and silent:
            log.warning("%s", unscored)
        totals = self._totals(samples)
        has_variance = any(sample_std(totals[members]) for members in by_group(samples))
        self._constant_rollouts = 0 if has_variance else self._constant_rollouts + 1
        if (
            self._constant_rollouts == ROLLOUTS_TO_WARN
            and self._has_scored.any()
            and len(by_group(samples)) < len(samples)
        ):
            log.warning(
                "For %d rollouts, no prompt's completions have differed in reward, so there is nothing to learn from. "
                "%s Look at them with --log_completions true.",
                *(ROLLOUTS_TO_WARN, self._why_constant(samples)),
            )

    def _find_rewards(self, name: str) -> list[int]:
        indices = [index for index, reward in enumerate(self.rewards) if name in (reward.name, reward.flag_value)]
        if not indices:
            known = ", ".join(reward.flag_value or reward.name for reward in self.rewards)
            raise UserError(f"--dynamic_sample_rewards {name} is not among this run's rewards: {known}.")
        return indices

    def _get_compared_scores(self, samples: Sequence[GRPOSample]) -> list[Floats]:
        """By default without length and repetition terms, which vary even where every answer is wrong."""
        scores_FN, compared = _rewards_NF(samples).T, []
        if self._compared_indices:
            return list(scores_FN[self._compared_indices])
        for reward, weight, scores in zip(self.rewards, self._weights, scores_FN, strict=True):
            function = reward.function if isinstance(reward, FunctionReward) else None
            if type(function) is CosineReward:
                lengths = [sample.completion_length for sample in samples]
                scores = np.array(list(map(function.recover_accuracy, scores, lengths)))
            if weight and not isinstance(function, SoftOverlong | RepetitionPenalty):
                compared.append(scores)
        return compared or list(scores_FN)

    def _why_constant(self, samples: Sequence[GRPOSample]) -> str:
        if all(len({tuple(samples[i].completion_ids) for i in members}) == 1 for members in by_group(samples)):
            return "A prompt's completions are all the same: raise --temperature, or loosen --top_k and --top_p."
        if all(sample.is_truncated for sample in samples):
            return "Every completion was cut off: raise --max_completion_length."
        values = ", ".join(f"{value:g}" for value in np.unique(self._totals(samples))[:4])
        return f"The last rollout's rewards were {values}: the prompts may be too hard or too easy."

    def _totals(self, samples: Sequence[GRPOSample]) -> Floats:
        return total_rewards(_rewards_NF(samples), self._weights)


def _rewards_NF(samples: Sequence[GRPOSample]) -> Floats:
    return np.array([sample.rewards for sample in samples], dtype=np.float64)  # None becomes NaN
