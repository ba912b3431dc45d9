"""The pure functions: hand-computed values, and properties on seeded random inputs."""

import math
from functools import partial

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import assert_same
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from swift.infer_engine.builtin.sampling import draw_tokens, filtered, quantiles, seen_tokens
from swift.rl_core.advantages import gdpo_advantages, group_advantages, total_rewards
from swift.rl_core.losses import distillation_loss, generalized_jsd
from swift.rl_core.packing import group_indices, pack_rows, pack_trees, share_out
from swift.rl_core.pictures import Pictures, keyed, unkeyed
from swift.rl_core.requests import SamplingParams
from swift.rl_core.schedules import chord_mu, rlsd_lambda
from swift.rl_core.tree import PrefixTree

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
sequence_lists = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=10)
scales = st.sampled_from(["group", "batch", "none"])
estimators = st.sampled_from(["grpo", "rloo", "reinforce_plus_plus"])
seeds = st.integers(0, 10**6)


def prefixes(sequences):
    return {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}


@seeded
@given(sequence_lists)
def test_the_tree_holds_each_prefix_once_and_tokens_see_their_own_past(sequences):
    tree = PrefixTree.build(sequences)
    assert len(tree.token_ids) == len(prefixes(sequences))
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.token_ids[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        for depth, token in enumerate(path):
            assert [key for key in range(token + 1) if token < tree.subtree_ends[key]] == path[: depth + 1].tolist()


@seeded
@given(sequence_lists, st.integers(1, 3))
def test_stems_and_tails_make_up_the_tree(sequences, shortest):
    tree = PrefixTree.build(sequences)
    families = tree.stems_and_tails(shortest)
    joined = [tree.token_ids[[*stem, *tail]].tolist() for stem, tails in families for tail in tails]
    assert prefixes(joined) == prefixes(sequences)
    assert all(len(stem) >= shortest and tails for stem, tails in families if len(stem))


@seeded
@given(seeds, st.sampled_from([1, 5, 256, 700, 1024]))
def test_a_quantile_by_blocks_is_the_plain_one(seed, size):
    generator = torch.Generator().manual_seed(seed)
    # Whole weights and levels of few bits are exact, so that ties fall alike. Some blocks are empty.
    weights = torch.randint(1, 9, (17, size), generator=generator) * (torch.rand(17, size, generator=generator) < 0.01)
    weights[:, seed % size] += 1
    levels = torch.tensor([2**-24, *(n / 16 for n in range(1, 17))])[:, None]
    sums = weights.double().cumsum(-1)
    expected = torch.searchsorted(sums, levels * sums[:, -1:])
    assert torch.equal(quantiles(weights.float(), levels), expected)


@seeded
@given(sequence_lists, st.integers(1, 30), st.randoms())
def test_packing_uses_each_sample_once_within_the_budget(sequences, budget, random):
    group_ids = [random.choice("abc") for _ in sequences]
    trees, rows = pack_trees(sequences, group_ids, budget), pack_rows(sequences, budget)
    for passes in (trees, rows):
        assert sorted(index for part in passes for index in part) == list(range(len(sequences)))
    assert all(len(part) == 1 or len(prefixes(sequences[i] for i in part)) <= budget for part in trees)
    assert all(len(part) == 1 or len(part) * max(len(sequences[i]) for i in part) <= budget for part in rows)
    for group in group_indices(group_ids):
        if len(prefixes(sequences[index] for index in group)) <= budget:
            assert any(set(group) <= set(part) for part in trees)


@seeded
@given(st.lists(st.integers(0, 5), max_size=20), st.integers(1, 6))
def test_shares_are_balanced_and_split_a_group_only_to_fill_a_process(group_ids, count):
    def cost(members):
        return sum(1 + index % 7 for index in members)

    groups = group_indices(group_ids)
    shares = share_out(groups, cost, count)
    assert sorted(index for share in shares for index in share) == list(range(len(group_ids)))
    assert (len(shares), sum(map(bool, shares))) == (count, min(count, len(group_ids)))
    assert max(map(cost, shares)) - min(map(cost, shares)) <= max(map(cost, groups), default=0)
    if len(groups) >= count:
        assert all(any(set(group) <= set(share) for share in shares) for group in groups)


@seeded
@given(st.lists(st.integers(0, 2), max_size=20), st.integers(0, 2**40 - 1))
def test_keyed_ids_name_the_images_and_their_places(ids, key):
    marked = np.array(keyed(ids, Pictures(key, (), 2, 0, {}, {}, None)), dtype=np.int64)
    keys, places = unkeyed(marked[marked < 0])
    assert np.where(marked < 0, 2, marked).tolist() == ids
    assert (keys.tolist(), places.tolist()) == ([key] * ids.count(2), list(range(ids.count(2))))


def test_advantages_by_hand():
    rewards, groups = np.array([1.0, 10.0, 3.0, 10.0, np.nan]), ["a", "b", "a", "b", "a"]
    centred = np.array([-1.0, 0, 1, 0, 0])
    assert_same(group_advantages(rewards, groups, "none"), centred)
    assert_same(group_advantages(rewards, groups, "group"), centred / (math.sqrt(2) + 1e-4), 1e-12)
    assert_same(group_advantages(rewards, groups, "batch"), centred / (math.sqrt(22) + 1e-4), 1e-12)
    totals = total_rewards(np.array([[1, 2], [np.nan, 2], [np.nan, np.nan]]), [1, 0.5])
    np.testing.assert_array_equal(totals, [2, 1, np.nan])


def test_the_other_estimators_by_hand():
    rewards, groups = np.array([1.0, 2, 6, np.nan, 10, 14]), list("aaaabb")
    centred = np.array([-2.0, -1, 3, 0, -2, 2])
    # Each reward less the mean of the others that were scored.
    assert_same(group_advantages(rewards, groups, "none", "rloo"), np.array([1 - 4, 2 - 3.5, 6 - 1.5, 0, -4, 4]))
    by_batch = group_advantages(rewards, groups, "batch", "reinforce_plus_plus")
    assert_same(by_batch, centred / (math.sqrt(22 / 4) + 1e-4), 1e-12)


def test_gdpo_by_hand():
    rewards = np.array([[0, 300], [1, 100], [2, 200], [5, np.nan], [5, np.nan]])
    combined = np.array([-1 + 2 * 1, 0 + 2 * -1, 1 + 2 * 0, 0, 0])
    assert_same(gdpo_advantages(rewards, [1, 2], list("aaabb")), combined / math.sqrt(6 / 4), 1e-7)


@seeded
@given(st.lists(st.tuples(st.floats(-1e3, 1e3), st.sampled_from("abc")), min_size=1), scales, estimators, st.randoms())
def test_advantages_follow_group_ids_and_not_row_order(rows, scale, estimator, random):
    def advantages(order):
        return group_advantages(np.array([rows[i][0] for i in order]), [rows[i][1] for i in order], scale, estimator)

    order = random.sample(range(len(rows)), len(rows))
    assert_same(advantages(order), advantages(range(len(rows)))[order], 1e-6)


@seeded
@given(st.floats(-1e6, 1e6), st.integers(0, 9), scales, estimators)
def test_a_constant_group_has_exactly_no_advantage(reward, size, scale, estimator):
    rewards, groups = np.array([reward] * size + [np.nan, 0, 1]), ["same"] * (size + 1) + ["other"] * 2
    assert not group_advantages(rewards, groups, scale, estimator)[:-2].any()
    assert not gdpo_advantages(rewards[:, None], [1], groups)[:-2].any()


def test_top_k_and_the_supervised_term_by_hand():
    student, teacher = torch.tensor([[[0.1, 0.3, 0.6]], [[0.6, 0.3, 0.1]]]).log()
    loss = partial(distillation_loss, student, teacher, torch.tensor([2]), beta=0)
    over_two = 2 / 3 * math.log((2 / 3) / (1 / 4)) + 1 / 3 * math.log((1 / 3) / (3 / 4))
    assert_same(loss(top_k=2).item(), over_two)
    assert_same(loss(top_k=9).item(), 0.5 * math.log(6))
    assert_same(loss(top_k=2, sft_alpha=0.5, temperature=2).item(), over_two - 0.5 * math.log(0.36 / 0.46))


def test_schedules_by_hand():
    assert [rlsd_lambda(step, 0.5, 2, 4) for step in (0, 1, 2, 4, 6, 9)] == [0, 0.25, 0.5, 0.25, 0, 0]
    assert rlsd_lambda(99, 0.5, 0, 0) == 0.5
    assert_same([chord_mu(step, 0.9, 0.1, 2, 3) for step in (0, 1, 2, 3, 5, 9)], [0.0, 0.45, 0.9, 0.7, 0.1, 0.1])


@seeded
@given(seeds, st.floats(0.01, 0.99) | st.sampled_from([0, 1]), st.sampled_from([0.1, 3, 100]))
def test_the_divergence_and_its_gradient_match_the_textbook(seed, beta, spread):
    logits, teacher = torch.randn(2, 3, 7, generator=torch.Generator().manual_seed(seed)) * spread
    ours, exact = logits.clone().requires_grad_(), logits.double().requires_grad_()
    log_p, log_q = teacher.double().log_softmax(-1), exact.log_softmax(-1)

    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        expected = kl(log_q, log_p) if beta else kl(log_p, log_q)
    else:
        log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
        expected = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    actual = generalized_jsd(ours.log_softmax(-1), teacher.log_softmax(-1), beta)
    (actual.sum() + expected.sum()).backward()
    assert_same((actual, ours.grad), (expected.float(), exact.grad.float()))


@seeded
@given(seeds, st.integers(1, 30), st.floats(0.05, 0.99), st.floats(0, 0.5))
def test_filters_keep_what_transformers_keeps(seed, top_k, top_p, min_p):
    logits = expected = torch.randn(4, 20, generator=torch.Generator().manual_seed(seed)) * 2
    for warper in (TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        expected = warper(None, expected)
    assert torch.equal(filtered(logits.softmax(-1), SamplingParams(1, top_k, top_p, min_p)) > 0, expected.isfinite())


def test_draws_follow_the_distribution_and_never_take_an_impossible_token():
    probs, quantiles = torch.tensor([0, 0.5, 0, 0.3, 0.2, 0]), torch.linspace(1e-9, 1, 1000)
    tokens, logprobs = draw_tokens(probs.log().expand(1000, -1), quantiles, SamplingParams())
    assert_same(tokens.bincount(minlength=6) / 1000, probs, 2e-3)
    assert logprobs.isfinite().all()


def test_the_repetition_penalty_is_transformers_and_leaves_log_probs_alone():
    logits, params = torch.tensor([[1.0, -1, 0.5, 2]]), SamplingParams(repetition_penalty=2)
    seen = seen_tokens([[0, 1, 1]] * 1000, params, 4, "cpu")
    tokens, logprobs = draw_tokens(logits.expand(1000, -1), torch.linspace(1e-9, 1, 1000), params, seen)
    expected = RepetitionPenaltyLogitsProcessor(2.0)(torch.tensor([[0, 1, 1]]), logits).softmax(-1)[0]
    assert_same(tokens.bincount() / 1000, expected, 2e-3)
    assert_same(logprobs, logits[0].log_softmax(-1)[tokens])
    assert seen.gather(1, tokens[:, None]).all()
