"""Which tokens and rollouts make up a step of GRPO or GKD, and what is logged about them."""

import math

import pytest
import tiny
import torch

from swift import RLHFArguments
from swift.model.policy import Policy
from swift.pipelines.assembly import build_trainer
from swift.rl_core.objective import GRPOObjective
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
from swift.utils import UserError

CHORD = {"chord_mu_peak": 0.5, "chord_mu_valley": 0.5}
DIALOGUE = [
    {"role": role, "content": content}
    for role, content in zip(["user", "assistant"] * 2, ["One?", "The first reply", "Two?", "Last"], strict=True)
]


def test_tokens_with_one_context_stay_on_one_side_of_the_entropy_threshold(make_trainer, monkeypatch):
    plans, score, plan = [], Policy.score, GRPOObjective.plan

    def score_with_rounding_errors(self, *args, **kwargs):
        scores = score(self, *args, **kwargs)
        return scores._replace(statistics=scores.statistics * (1 + 2**-8 * torch.rand_like(scores.statistics)))

    trainer = make_trainer(tiny.model(), top_entropy_quantile=0.25, max_completion_length=1)
    monkeypatch.setattr(Policy, "score", score_with_rounding_errors)
    monkeypatch.setattr(GRPOObjective, "plan", lambda *args: plans.append(plan(*args)) or plans[-1])
    trainer.accumulate_gradients()
    assert sorted(plans[0].batch.entropy_mask.view(2, 4).sum(1).tolist()) == [0, 4]


def test_chord_trains_every_reply_under_a_scheduler(make_trainer, monkeypatch):
    monkeypatch.setitem(multi_turns, "single_turn", MultiTurnScheduler)
    settings = CHORD | {"multi_turn_scheduler": "single_turn", "max_turns": 1, "max_completion_length": 2}
    losses = []
    for loss_scale in (None, "default", "last_round"):
        parts = {"chord_sft_dataset": [{"messages": DIALOGUE}]}
        trainer = make_trainer(tiny.model(), parts=parts, loss_scale=loss_scale, **settings)
        trainer.accumulate_gradients()
        losses.append(trainer.metrics.flush()["chord/sft_loss"])
    assert losses[0] == losses[1] != losses[2]


def test_chord_logs_a_finite_loss_for_a_step_with_no_supervised_tokens(make_trainer):
    rows = [{"messages": [*DIALOGUE[:-1], DIALOGUE[-1] | {"loss": False}]}]
    trainer = make_trainer(tiny.model(), parts={"chord_sft_dataset": rows}, max_completion_length=2, **CHORD)
    trainer.accumulate_gradients()
    assert math.isfinite(trainer.metrics.flush()["loss"])


def test_gkd_draws_lmbda_for_each_rollout_and_measures_only_sampled_completions(make_trainer):
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 12, "steps_per_generation": 1}
    trainer = make_trainer(tiny.model(), tiny.model(seed=1), max_completion_length=1, **sizes)
    trainer.accumulate_gradients()
    line = trainer.metrics.flush()
    assert 0 < line["on_policy_ratio"] < 1
    assert line["completions/max_length"] == line["completions/clipped_ratio"] == 1


def test_a_scheduler_that_overrides_async_infer_is_refused(flags, monkeypatch):
    class BatchScheduler(MultiTurnScheduler):
        async def async_infer(self, infer_requests, request_config): ...

    monkeypatch.setitem(multi_turns, "batch", BatchScheduler)
    with pytest.raises(UserError, match="batch overrides async_infer"):
        build_trainer(RLHFArguments(**flags(multi_turn_scheduler="batch")))


def test_a_solution_that_the_environment_cannot_check_is_refused(make_trainer):
    with pytest.raises(UserError, match="does not score 1 against itself"):
        make_trainer(tiny.model(), rows=[{"query": "Well?", "solution": ""}], gym_env="math_env")
