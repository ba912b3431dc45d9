"""Samples, the collator, and what both trainers share."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import tiny
import torch

from swift import GKDTrainer, GRPOTrainer
from swift.infer_engine import protocol
from swift.rl_core.data import GKDSample, GRPOSample, OnPolicySample
from swift.rlhf_trainers import RLHFTrainerMixin
from swift.rlhf_trainers.gkd_loss import DataSource
from swift.rlhf_trainers.utils import collate_to_gkd_micro_batch, collate_to_grpo_micro_batch

ROW = {"messages": [{"role": "user", "content": "Hi"}], "hints": {"steps": [1]}, "is_truncated": True}


def mutable_ids(value):
    if isinstance(value, OnPolicySample):
        return mutable_ids(vars(value))
    if not isinstance(value, dict | list):
        return set()
    return {id(value)}.union(*map(mutable_ids, value.values() if isinstance(value, dict) else value))


@pytest.mark.parametrize("cls", [OnPolicySample, GRPOSample, GKDSample])
def test_from_row(cls):
    sample = cls.from_row(ROW)
    assert type(sample) is cls
    assert sample.extra == {"hints": {"steps": [1]}}
    assert not mutable_ids(sample) & mutable_ids(ROW)
    assert not sample.is_truncated
    sample.finish_reason = "length"
    assert sample.is_truncated


def test_a_group_and_its_row_share_nothing_mutable(make_trainer):
    rows = [deepcopy(ROW)]
    trainer = make_trainer(tiny.model(), rows=rows, num_generations=8)
    samples = trainer.roll_out(True)
    parts = [mutable_ids(part) for part in [*samples, trainer.train_dataset[0]]]
    assert [type(sample) for sample in samples] == [GRPOSample] * 8
    assert len(set().union(*parts)) == sum(map(len, parts))
    assert rows == [ROW]


def test_views_of_a_sample():
    row = ROW | {"teacher_prompt": "Hi, with a hint", "dataset": 7, "gap": None, "chat_template_kwargs": {"a": 1}}
    sample = GKDSample.from_row(row | {"request_id": "r"})
    assert sample.to_template_dict() == {
        "messages": ROW["messages"],
        "chat_template_kwargs": {"a": 1},
        "add_eos": False,
    }
    assert (sample.get_tag(), sample.get_tag("gap")) == ("7", None)
    assert (sample.to_infer_request().uuid, sample.to_infer_request().data_dict) == ("r", {})
    assert set(sample.to_infer_request(include_extra=True).data_dict) == {"hints", "dataset", "chat_template_kwargs"}

    choice = protocol.ChatCompletionResponseChoice(0, protocol.ChatMessage("assistant", "Ho"), "stop", token_ids=[5, 2])
    output = protocol.RolloutOutput(protocol.ChatCompletionResponse([choice]), rollout_infos={"images": ["new"]})
    sample.apply_rollout_output(rollout_output=output)
    reward_row = sample.to_reward_row()
    assert [message["content"] for message in reward_row["messages"]] == ["Hi", "Ho"]
    assert (reward_row["images"], reward_row["response_token_ids"], reward_row["hints"]) == (
        ["new"],
        [5, 2],
        ROW["hints"],
    )

    assert sample.build_teacher_view() and not GKDSample.from_row(ROW).build_teacher_view()
    view = sample.to_teacher_template_dict()
    assert [message["content"] for message in view["messages"]] == ["Hi, with a hint", "Ho"]
    assert (view["response_token_ids"], sample.messages[0]["content"]) == ([5, 2], "Hi")


def test_the_collator_shares_the_prompt_and_trains_on_the_sampled_ids(template):
    # The text says something else, as it does when a word was sampled in unusual pieces.
    text = [*ROW["messages"], {"role": "assistant", "content": "other"}]
    samples = [
        GRPOSample(text, prompt_token_ids=[7, 8], response_token_ids=ids, advantages=advantage, finish_reason=reason)
        for ids, advantage, reason in [([11, 12, 2], 1.0, "stop"), ([10], -2.0, "length")]
    ]
    inputs, batch = collate_to_grpo_micro_batch(samples, template, device="cpu")
    assert inputs["tree"].token_ids.tolist() == [7, 8, 11, 12]
    assert (inputs["read_at"].tolist(), inputs["targets"].tolist()) == ([1, 2, 3, 1], [11, 12, 2, 10])
    assert batch.completion_mask.tolist() == [[True, True, True], [True, False, False]]
    assert batch.advantages.tolist() == [[1, 1, 1], [-2, 0, 0]]
    assert (batch.truncated_mask.tolist(), batch.seq_lengths.tolist()) == ([False, True], [5, 3])
    assert batch.to_device("meta").advantages.is_meta

    inputs, batch = collate_to_gkd_micro_batch([GKDSample(text)], template, device="cpu")
    assert (batch.data_source, template.decode(inputs["targets"].tolist())) == (DataSource.DATASET, "other<|im_end|>")


@pytest.mark.parametrize("is_gkd", [False, True])
def test_only_model_inputs_reach_the_model(make_trainer, is_gkd):
    rows = [row | {"labels": [1], "attention_mask": [0], "temperature": 0, "secret": "x"} for row in tiny.rows()]
    model, seen = tiny.model(), []
    trainer = make_trainer(model, tiny.model(seed=1) if is_gkd else None, rows=rows)
    model.model.register_forward_pre_hook(lambda _, args, kwargs: seen.append((args, set(kwargs))), with_kwargs=True)
    trainer.train()
    assert seen
    assert all(call == ((), {"input_ids", "position_ids", "attention_mask", "use_cache", "attend"}) for call in seen)


def test_groups_come_from_prompt_ids_and_not_from_text_or_order(make_trainer):
    def by_group(prompt_id, request_id, **kwargs):
        return [
            100 * int(group[-1]) + int(request[-1]) % 2 for group, request in zip(prompt_id, request_id, strict=True)
        ]

    trainer = make_trainer(tiny.model(), rewards=by_group, rows=[ROW], scale_rewards="none")
    drawn = trainer.draw()
    trainer.draw = lambda: [drawn[index] for index in (0, 4, 5, 1, 6, 2, 3, 7)]
    trainer.roll_out(False)
    assert len({tuple(sample.prompt_token_ids) for sample in drawn}) == 1
    assert [sample.advantages for sample in drawn] == [-0.5, 0.5] * 4


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([[3, 4, 5]], device=tiny.DEVICE)).logits


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("kind", ["plain", "lora", "unset_names", "reference_adapter", "named_adapters"])
def test_null_ref_context(kind, raises):
    model = tiny.model(lora=kind != "plain")
    owner, expected = SimpleNamespace(model=model), logits(tiny.model())
    if kind == "unset_names":
        owner.ref_adapter_name = owner.model_adapter_name = None
    if "adapter" in kind:
        torch.manual_seed(1)
        for name in ("ref", "mine"):
            model.add_adapter(name, tiny.lora_config())
        model.set_adapter("ref")
        owner.ref_adapter_name, expected = "ref", logits(model)
        owner.model_adapter_name = "mine" if kind == "named_adapters" else None
        model.set_adapter(owner.model_adapter_name or "default")
    next(weight for weight in model.parameters() if weight.requires_grad).requires_grad_(False)  # the user's choice
    before, trainable = logits(model), [weight.requires_grad for weight in model.parameters()]
    assert torch.equal(before, expected) == (kind == "plain")

    try:
        with RLHFTrainerMixin.null_ref_context(owner):
            assert torch.equal(logits(model), expected)
            if raises:
                raise KeyError
    except KeyError:
        assert raises
    else:
        assert not raises
    assert torch.equal(logits(model), before)
    assert [weight.requires_grad for weight in model.parameters()] == trainable


def test_both_trainers_have_the_mixin():
    assert GRPOTrainer.null_ref_context is GKDTrainer.null_ref_context is RLHFTrainerMixin.null_ref_context


def test_columns_with_a_fields_name_still_reach_rewards(make_trainer):
    def reward(extra, rewards, **kwargs):
        return [len(text) + number for text, number in zip(extra, rewards, strict=True)]

    trainer = make_trainer(
        tiny.model(), rewards=reward, rows=[ROW | {"extra": "abc", "rewards": 4, "prompt_id": "same"}]
    )
    samples = trainer.roll_out(False)
    assert ({sample.rewards[0] for sample in samples}, len({sample.prompt_id for sample in samples})) == ({7}, 2)
