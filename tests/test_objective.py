"""GRPO's losses as pure functions: hand-computed values, and properties on seeded random steps."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import assert_same

from swift import GRPOConfig
from swift.rl_core.data import GRPOBatch
from swift.rl_core.diagnostics import policy_metrics, sampler_metrics
from swift.rl_core.losses import reference_kl, supervised_loss
from swift.rl_core.objective import GRPOObjective, quantile
from swift.rl_core.policy_losses import LOG_RATIO_LEVELS, LOSS_TYPES, ROLLOUT_CORRECTIONS, discounted_sums

seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)
every_loss = pytest.mark.parametrize("loss_type", LOSS_TYPES)
LN2 = math.log(2)
# One group. The first sample has A = 1 and ratios 2 and 1; the second has A = -1, was cut off, and has ratio 1/2.
LOGPS = torch.tensor([[-1.0, -2.0], [-3.0, 0.0]])
LOG_RATIOS = torch.tensor([[LN2, 0], [-LN2, 0]])


def objective(step=0, **flags):
    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 5}
    return GRPOObjective(GRPOConfig(**sizes | flags), step)


def small_batch(**fields):
    mask = torch.tensor([[True, True], [True, False]])
    usual = {"old_per_token_logps": LOGPS - LOG_RATIOS, "advantages": torch.tensor([[1.0, 1], [-1, 0]])}
    return GRPOBatch(mask, torch.tensor([False, True]), mask.sum(1), group_index=torch.tensor([0, 0]), **usual | fields)


def loss_and_gradient(rule, batch, logps, entropies=None, passes=None):
    """As a trainer does it: a plan, which is told the log-probs only if it asks, and then pass by pass."""
    surveyed = (logps, entropies) if rule.needs_survey(batch) else (torch.zeros_like(logps), None)
    plan, leaf = rule.plan(batch, *surveyed), logps.clone().requires_grad_()
    total = plan.step_loss
    for rows in passes or [list(range(len(logps)))]:
        width = max(1, int(batch.completion_mask[rows].sum(1).max()))
        total = total + rule.loss(leaf[rows, :width], plan.batch.rows(rows, width), plan.counts)
    return total.detach(), torch.autograd.grad(total, leaf)[0]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ((-1.2 - 1) / 2 + 0.8) / 2),
        ({"epsilon": 0.6, "epsilon_high": 0.5}, ((-1.5 - 1) / 2 + 0.5) / 2),
        ({"loss_type": "bnpo"}, (-1.2 - 1 + 0.8) / 3),
        ({"loss_type": "dr_grpo"}, (-1.2 - 1 + 0.8) / (2 * 5)),
        ({"loss_type": "dapo"}, (-1.2 - 1 + 0.8) / 3),
        ({"loss_type": "cispo"}, (2 * 1 + 1 * 2 - 0.5 * 3) / 3),
        ({"loss_type": "cispo", "epsilon_high": 1.5}, (1.5 * 1 + 1 * 2 - 0.5 * 3) / 3),
        ({"loss_type": "sapo", "tau_neg": 2}, ((-4 * sigmoid(1) - 4 * sigmoid(0)) / 2 + 2 * sigmoid(-1)) / 2),
        ({"loss_type": "fipo"}, (-1.2 * 1.2 - 1 + 0.8) / 3),
        ({"loss_type": "fipo", "fipo_clip_high_only": False}, (-1.2 * 1.2 - 1 + 0.8 * 0.8) / 3),
        ({"loss_type": "fipo", "fipo_clip_range": 0}, (-1.2 * 2 - 1 + 0.8 * 0.5) / 3),
        ({"loss_type": "fipo", "fipo_clip_range": 0, "fipo_safety_threshold": 0.4}, (-1.2 * 2 - 1 + 0.8 * 0.8) / 3),
        ({"loss_type": "fipo", "delta": 1.5}, (-1.2 - 1 + 0.8) / 3),
        ({"loss_type": "real"}, math.log(1 + 1 / 4) + math.log(1 + 1 / 2)),
        ({"importance_sampling_level": "sequence", "epsilon": 1}, (-math.sqrt(2) + 0.5) / 2),
        ({"importance_sampling_level": "sequence_token", "epsilon": 1}, (-math.sqrt(2) + 0.5) / 2),
        ({"overlong_filter": True}, (-1.2 - 1) / 2 / 2),
        ({"overlong_filter": True, "loss_type": "bnpo"}, (-1.2 - 1) / 2),
        ({"overlong_filter": True, "loss_type": "dapo"}, (-1.2 - 1) / 3),
        ({"off_policy_sequence_mask_delta": 0.6, "loss_type": "bnpo"}, (-1.2 - 1) / 2),
        ({"off_policy_sequence_mask_delta": 0.7, "loss_type": "bnpo"}, (-1.2 - 1 + 0.8) / 3),
        ({"top_entropy_quantile": 0.5}, (-1 / 2 + 0.8) / 2),
    ],
)
def test_losses_by_hand(flags, expected):
    entropies = torch.tensor([[1.0, 2], [3, 9]])
    assert_same(loss_and_gradient(objective(**flags), small_batch(), LOGPS, entropies)[0].item(), expected, 1e-6)


def test_delta_bounds_a_negative_advantages_term():
    batch = small_batch(advantages=torch.tensor([[-1.0, -1], [0, 0]]))
    assert_same([loss_and_gradient(objective(delta=d), batch, LOGPS)[0].item() for d in (None, 1.5)], [3 / 4, 2.5 / 4])


def test_gradients_by_hand():
    def gradient(batch, **flags):
        return loss_and_gradient(objective(**flags), batch, LOGPS)[1].tolist()

    assert_same(gradient(small_batch()), [[0.0, -1 / 4], [0.0, 0.0]])
    # d/ds of log(1 + e^-s) at s = ln 2 is -1/3, and of log(1 + e^s) at -2 ln 2 is 1/5.
    assert_same(gradient(small_batch(), loss_type="real"), [[-1 / 3, -1 / 3], [2 / 5, 0.0]])
    assert_same(gradient(small_batch(old_per_token_logps=None), loss_type="real"), [[-1 / 2, -1 / 2], [1.0, 0.0]])
    # The two sequence levels differ where a sample's tokens have different advantages.
    uneven, share = small_batch(advantages=torch.tensor([[1.0, 0], [0, 0]])), -math.sqrt(2) / 4
    assert_same(gradient(uneven, importance_sampling_level="sequence", epsilon=1)[0], [share / 2, share / 2])
    assert_same(gradient(uneven, importance_sampling_level="sequence_token", epsilon=1)[0], [share, 0.0])


def test_real_leaves_out_what_was_not_scored():
    batch = small_batch(advantages=torch.tensor([[1.0, 1], [0, 0]]), scored_mask=torch.tensor([True, False]))
    assert loss_and_gradient(objective(loss_type="real"), batch, LOGPS)[0] == 0


def test_real_has_no_loss_once_the_better_side_is_filtered_out():
    batch = small_batch(advantages=torch.tensor([[-1.0, -1], [1, 0]]))
    assert loss_and_gradient(objective(loss_type="real", overlong_filter=True), batch, LOGPS)[0] == 0


def test_the_kl_term_by_hand():
    assert_same(reference_kl(torch.tensor([-2.0, -9]), torch.tensor([-1.0, -1])), torch.tensor([math.e - 2, 10]))
    batch = small_batch(ref_per_token_logps=LOGPS + 1)
    # The entropy mask takes the first token's policy term, and leaves its KL.
    loss, _ = loss_and_gradient(objective(beta=0.1, top_entropy_quantile=0.5), batch, LOGPS, -LOGPS)
    assert_same(loss.item(), (-1 / 2 + 0.8) / 2 + 0.1 * (math.e - 2), 1e-6)


@pytest.mark.parametrize(
    ("mode", "weights", "clipped"),
    [
        ("token_truncate", [2, 1 / 4, 2], 2 / 3),
        ("token_mask", [0, 1 / 4, 0], 2 / 3),
        ("sequence_truncate", [1.5, 1.5, 2], 1 / 3),
        ("sequence_mask", [9, 1 / 4, 0], 1 / 3),
    ],
)
def test_rollout_corrections_by_hand(mode, weights, clipped):
    batch = small_batch(rollout_per_token_logps=LOGPS - LOG_RATIOS - torch.tensor([[9, 1 / 4], [3, 1]]).log())
    rule = objective(loss_type="bnpo", rollout_importance_sampling_mode=mode)
    expected = (-1.2 * weights[0] - weights[1] + 0.8 * weights[2]) / 3
    assert_same(loss_and_gradient(rule, batch, LOGPS)[0].item(), expected)
    logged = {
        name.removeprefix("rollout_correction/"): v.item() for name, v in sampler_metrics(rule, LOGPS, batch).items()
    }
    assert_same([logged["kl"], logged["clipped_frac"]], [-math.log(27 / 4) / 3, clipped])
    assert_same(logged["ess"], sum(weights) ** 2 / 3 / sum(weight**2 for weight in weights))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"teacher_kl_coef": 2}, -(1 + 0.2) - (1 - 2) - (-1 + 2)),
        ({"advantage_reweight": "rlsd"}, -(0.5 + 0.5 * math.exp(0.1)) - (0.5 + 0.5 * 0.8) + (0.5 + 0.5 * 0.8)),
        ({"advantage_reweight": "rlsd", "rlsd_negative_only": True, "rlsd_lambda": 1}, -1 - 1 + 0.8),
        ({"advantage_reweight": "rlsd", "rlsd_lambda_warmup_steps": 5}, -1 - 1 + 1),
        ({"sdar_loss_coef": 2}, -1 + 2 * (0.1 * sigmoid(0.5) - sigmoid(-5) + sigmoid(5))),
    ],
)
def test_teacher_terms_by_hand(flags, expected):
    batch = small_batch(old_per_token_logps=None, teacher_per_token_logps=LOGPS + torch.tensor([[0.1, -1], [1, 0]]))
    loss, gradient = loss_and_gradient(objective(loss_type="bnpo", **flags), batch, LOGPS)
    assert_same(loss.item(), expected / 3)
    if "sdar_loss_coef" in flags:
        assert_same(gradient[0, 0].item(), (-1 - 2 * sigmoid(0.5)) / 3)


def test_chords_token_weights_by_hand():
    logps = torch.tensor([0.25]).log().requires_grad_()
    (slope,) = torch.autograd.grad(supervised_loss(logps, by_uncertainty=True), logps)
    assert_same([supervised_loss(logps, by_uncertainty=False).item(), slope.item()], [2 * LN2, -3 / 16])


def test_metrics_by_hand():
    logged = policy_metrics(objective(), LOGPS, small_batch(ref_per_token_logps=LOGPS + 1))
    shares = {"low_mean": 1 / 3, "high_mean": 1 / 3, "region_mean": 2 / 3, "low_min": 0.0, "high_max": 0.5}
    expected = {"kl": math.e - 2} | {f"clip_ratio/{name}": share for name, share in shares.items()}
    assert_same({name: value.item() for name, value in logged.items()}, expected)


def random_step(seed, spread=0.3):
    """Three groups of four, of uneven lengths, in no order. Padding is zero, as the collator leaves it."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 7, (12,), generator=generator)
    mask = torch.arange(6) < lengths[:, None]
    noise = torch.randn(6, 12, 6, generator=generator) * mask
    logps = -noise[0].abs()
    others = dict(zip(("old", "ref", "rollout"), logps + spread * noise[1:4].sign(), strict=True))
    batch = GRPOBatch(
        mask,
        lengths == 6,
        lengths,
        **{f"{name}_per_token_logps": value for name, value in others.items()},
        advantages=noise[4, :, :1] * mask,
        group_index=torch.randperm(12, generator=generator) % 3,
    )
    return batch, logps, noise[5].abs()


options = st.fixed_dictionaries(
    {},
    optional={
        "importance_sampling_level": st.sampled_from(list(LOG_RATIO_LEVELS)),
        "rollout_importance_sampling_mode": st.sampled_from(list(ROLLOUT_CORRECTIONS)),
        "top_entropy_quantile": st.just(0.4),
        "off_policy_sequence_mask_delta": st.just(0.05),
        "overlong_filter": st.just(True),
        "delta": st.just(1.3),
    },
)


def with_options(loss_type, flags):
    refused = ("top_entropy_quantile", "rollout_importance_sampling_mode") if loss_type == "real" else ()
    return objective(loss_type=loss_type, **{name: value for name, value in flags.items() if name not in refused})


@every_loss
@seeded
@given(st.integers(0, 10**6), options, st.permutations(range(12)), st.integers(1, 12))
def test_row_order_and_layout_do_not_change_the_gradient(loss_type, seed, flags, order, size):
    rule, (batch, logps, entropies) = with_options(loss_type, flags), random_step(seed)
    loss, gradient = loss_and_gradient(rule, batch, logps, entropies)
    passes = [list(range(start, min(start + size, 12))) for start in range(0, 12, size)]
    actual = loss_and_gradient(rule, batch.rows(order, 6), logps[order], entropies[order], passes)
    assert gradient.any() and not gradient[~batch.completion_mask].any()
    assert_same(actual, (loss, gradient[order]), 1e-6)


@every_loss
@seeded
@given(st.integers(0, 10**6), options, st.sampled_from(["none", "filtered", "empty"]))
def test_a_log_ratio_of_100_and_all_masked_batches_stay_finite(loss_type, seed, flags, masked):
    batch, logps, entropies = random_step(seed, spread=100)
    batch.truncated_mask |= masked == "filtered"
    batch.completion_mask &= masked != "empty"
    rule = with_options(loss_type, flags | {"overlong_filter": True, "fipo_clip_range": 0})
    loss, gradient = loss_and_gradient(rule, batch, logps, entropies)
    assert all(value.isfinite().all() for value in (loss, gradient, *policy_metrics(rule, logps, batch).values()))
    assert masked == "none" or not gradient.any()


@seeded
@given(st.lists(st.floats(-3, 3), min_size=1, max_size=40), st.floats(0, 1))
def test_the_scan_and_the_quantile_match_their_definitions(values, share):
    expected = [sum(share**k * value for k, value in enumerate(values[start:])) for start in range(len(values))]
    assert_same(discounted_sums(torch.tensor([values]), share)[0], torch.tensor(expected))
    assert_same(quantile(torch.tensor(values), share), torch.tensor(values).quantile(share))
