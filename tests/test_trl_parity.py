"""Our losses and gradients against TRL's own trainers, on the same samples."""

from copy import deepcopy

import pytest
import tiny
import torch
import trl
from datasets import Dataset
from tiny import assert_same, assert_same_gradients, gradients
from trl.experimental import gkd

from swift.arguments.objective_flags import DPO_LOSSES

ON_CPU = {"use_cpu": tiny.DEVICE.type == "cpu", "bf16": False, "report_to": "none", "gradient_checkpointing": False}
CLIPPED = {"loss_type": "grpo", "epsilon": 0.03, "epsilon_high": 0.05, "beta": 0.3, "num_iterations": 2}


def length_reward(completion_ids, **kwargs):
    return [len(ids) + ids[0] / 50 for ids in completion_ids]


def nudge(*models):
    """The same change to each model's trained weights, as an optimiser step would make.

    It is small, because ms-swift's formula caps a token's KL at 10 and TRL's does not.
    """
    for model in models:
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.005 * torch.randn(weight.shape, generator=generator).to(weight.device)


def first_id_reward(completion_ids, **kwargs):
    return [ids[0] % 3 for ids in completion_ids]


def compare(make_trainer, tmp_path, shared, our_own=(), their_own=(), lora=True, kind="GRPO", edit=None):
    """One rollout of ours through both trainers. Returns our metrics."""
    shared = {
        "temperature": 0.8,
        "num_generations": 4,
        "max_completion_length": 12,
        "reward_weights": [1, 0.5],
    } | shared
    shared |= {"per_device_train_batch_size": 8}
    rewards, is_reused = [length_reward, first_id_reward], shared.get("num_iterations", 1) > 1
    their_own = ({"use_bias_correction_kl": False} if kind == "GRPO" else {}) | dict(their_own)
    theirs = getattr(trl, f"{kind}Trainer")(
        tiny.save(tmp_path / "base"),
        rewards,
        getattr(trl, f"{kind}Config")(tmp_path, **shared | their_own, **ON_CPU),
        Dataset.from_list([{"prompt": "unused"}] * 2),
        peft_config=tiny.lora_config(init_lora_weights=True) if lora else None,
    )
    model = tiny.model(lora=lora, eos_token_id=list(range(0, tiny.VOCAB_SIZE, 9)))  # so that lengths are uneven
    model.load_state_dict(theirs.model.state_dict())
    ours = make_trainer(model, rewards=rewards, **shared | dict(our_own))
    nudge(model, theirs.model)  # away from the reference

    samples = ours.roll_out(outlives_step=is_reused)
    ids = [sample.response_token_ids for sample in samples]
    assert len(set(map(len, ids))) > 2
    theirs._generate_single_turn = lambda *args, **kwargs: (ids, None, None) if kind == "GRPO" else ids
    theirs.model.train()
    theirs.current_gradient_accumulation_steps = 1
    inputs = theirs._generate_and_score_completions([{"prompt": sample.messages[:-1]} for sample in samples])
    if is_reused:
        nudge(model, theirs.model)  # away from the old policy
    if edit:
        edit(theirs, inputs, samples)
    loss = theirs.compute_loss(theirs.model, inputs)
    loss.backward()

    ours.backward(samples)
    metrics = ours.metrics.flush()
    # RLOO's ratio is the whole sequence's, which is dr_grpo's gradient without its constant.
    scale = 1 if kind == "GRPO" else shared["max_completion_length"]
    assert_same([sample.advantages for sample in samples], inputs["advantages"].tolist(), 3e-4)
    assert kind != "GRPO" or metrics["loss"] == pytest.approx(loss.item(), abs=2e-5, rel=3e-4)
    assert_same_gradients({name: g * scale for name, g in gradients(model).items()}, gradients(theirs.model))
    return metrics


@pytest.mark.parametrize("scale_rewards", ["group", "batch", "none"])
@pytest.mark.parametrize(("beta", "num_iterations"), [(0.0, 1), (0.3, 1), (0.3, 2)])
@pytest.mark.parametrize("lora", [True, False])
def test_grpo(make_trainer, tmp_path, lora, beta, num_iterations, scale_rewards):
    settings = {"beta": beta, "num_iterations": num_iterations, "scale_rewards": scale_rewards}
    metrics = compare(make_trainer, tmp_path, CLIPPED | settings, lora=lora)
    assert (metrics["clip_ratio/region_mean"] > 0) == (num_iterations > 1)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo"])
def test_loss_types(make_trainer, tmp_path, loss_type, level):
    settings = {"loss_type": loss_type, "importance_sampling_level": level}
    compare(make_trainer, tmp_path, CLIPPED | settings | ({"epsilon_high": 1.05} if loss_type == "cispo" else {}))


@pytest.mark.parametrize(
    ("shared", "our_own", "their_own"),
    [
        ({"delta": 1.05, "epsilon_high": 0.02}, {}, {}),
        ({"top_entropy_quantile": 0.3}, {}, {}),
        ({"beta": 0}, {"off_policy_sequence_mask_delta": 0}, {"off_policy_mask_threshold": 0}),
        ({}, {"scale_rewards": "gdpo"}, {"multi_objective_aggregation": "normalize_then_sum"}),
    ],
    ids=["delta", "entropy", "sequence mask", "gdpo"],
)
def test_options(make_trainer, tmp_path, shared, our_own, their_own):
    assert compare(make_trainer, tmp_path, CLIPPED | shared, our_own, their_own).get("masked_ratio", 1) > 0


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo"])
def test_the_overlong_filter(make_trainer, tmp_path, loss_type):
    def mask_as_trl_does(theirs, inputs, samples):  # it would go by its one EOS, and this model has many
        inputs["completion_mask"][[sample.is_truncated for sample in samples]] = 0

    settings = CLIPPED | {"loss_type": loss_type}
    assert (
        compare(make_trainer, tmp_path, settings, {"overlong_filter": True}, edit=mask_as_trl_does)["masked_ratio"] > 0
    )


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask"])
def test_rollout_corrections(make_trainer, tmp_path, mode):
    def as_if_from_another_engine(theirs, inputs, samples):
        old = inputs["old_per_token_logps"]
        inputs["sampling_per_token_logps"] = old + torch.randn(
            old.shape, generator=torch.Generator().manual_seed(0)
        ).to(old)
        for sample, row in zip(samples, inputs["sampling_per_token_logps"].tolist(), strict=True):
            sample.rollout_logprobs = [row[: len(sample.response_token_ids)]]
        theirs.use_vllm = theirs.vllm_importance_sampling_correction = True

    their_own = {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 2}
    our_own, shared = {"rollout_importance_sampling_mode": mode}, CLIPPED | {"beta": 0}
    metrics = compare(make_trainer, tmp_path, shared, our_own, their_own, edit=as_if_from_another_engine)
    assert metrics["rollout_correction/clipped_frac"] > 0


def test_rloo_with_the_kl_in_the_reward(make_trainer, tmp_path):
    our_own = {"advantage_estimator": "rloo", "loss_type": "dr_grpo"}
    assert compare(make_trainer, tmp_path, {"beta": 0.3}, our_own, kind="RLOO")["kl"] != 0


@pytest.mark.parametrize("beta", [0.0, 0.2, 0.5, 1.0])
@pytest.mark.parametrize("lora", [True, False])
def test_gkd_on_dataset_responses(make_trainer, tmp_path, lora, beta):
    model, teacher = tiny.model(lora=lora), tiny.model(seed=1, hidden_size=48)
    config = gkd.GKDConfig(tmp_path, beta=beta, lmbda=0.0, temperature=1.0, **ON_CPU)
    theirs = gkd.GKDTrainer(
        deepcopy(model), deepcopy(teacher), config, None, Dataset.from_list(tiny.rows()), None, tiny.tokenizer()
    )
    ours = make_trainer(model, teacher, beta=beta, lmbda=0, temperature=1.0)
    samples = ours.roll_out(outlives_step=False)

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value).to(tiny.DEVICE)

    inputs = {
        "input_ids": padded([sample.encoded["input_ids"] for sample in samples], 0),
        "attention_mask": padded([[1] * len(sample.encoded["labels"]) for sample in samples], 0),
        "labels": padded([sample.encoded["labels"] for sample in samples], -100),
    }
    loss = theirs.compute_loss(theirs.model, inputs)
    loss.backward()

    ours.backward(samples)
    assert_same(ours.metrics.flush()["loss"], loss.item(), tolerance=1e-5)
    assert_same_gradients(gradients(model), gradients(theirs.model))


def their_offline(kind, tmp_path, lora, rows, **settings):
    theirs = getattr(trl, f"{kind}Trainer")(
        tiny.save(tmp_path / "base"),
        args=getattr(trl, f"{kind}Config")(tmp_path, max_length=None, **settings, **ON_CPU),
        train_dataset=Dataset.from_list(rows),
        peft_config=tiny.lora_config(init_lora_weights=True) if lora else None,
    )
    model = tiny.model(lora=lora)
    model.load_state_dict(theirs.model.state_dict())
    return theirs, model


def assert_same_step(ours, theirs, features):
    """`features` has TRL's token ids of the samples."""
    nudge(ours.model, theirs.model)  # away from the reference
    samples = ours.next_samples(6, with_reply=True)
    batch = theirs._prepare_inputs(theirs.data_collator(features(samples)))
    theirs.model.train()
    (loss := theirs.compute_loss(theirs.model, batch)).backward()
    ours.backward(samples)
    metrics = ours.metrics.flush()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradients(gradients(ours.model), gradients(theirs.model))
    return metrics, {name: values[-1] for name, values in theirs._metrics["train"].items()}


@pytest.mark.parametrize("lora", [True, False])
def test_sft(make_offline, tmp_path, lora):
    def features(samples):
        rows = [(one.prompt_token_ids, one.response_token_ids) for one in samples]
        return [{"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply} for prompt, reply in rows]

    theirs, model = their_offline("SFT", tmp_path, lora, tiny.rows())
    ours, expected = assert_same_step(make_offline("sft", model, max_tokens_per_pass=120), theirs, features)
    assert ours["token_acc"] == pytest.approx(expected["mean_token_accuracy"])


@pytest.mark.parametrize(
    ("lora", "shared", "our_own", "their_own"),
    [
        *((True, {"loss_type": name}, {}, {}) for name in DPO_LOSSES),
        (False, {}, {}, {}),
        (True, {"loss_type": "robust", "label_smoothing": 0.2}, {}, {}),
        (True, {"ld_alpha": 0.3}, {}, {}),
        (
            True,
            {},
            {"rpo_alpha": 0.7, "share_prefixes": False},
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.7]},
        ),
    ],
)
def test_dpo(make_offline, tmp_path, lora, shared, our_own, their_own):
    def features(samples):
        return [
            {
                "prompt_ids": one.prompt_token_ids,
                "chosen_ids": one.response_token_ids,
                "rejected_ids": other.response_token_ids,
            }
            for one, other in zip(samples[::2], samples[1::2], strict=True)
        ]

    rows = [{"prompt": "unused", "chosen": " a", "rejected": " b"}]
    theirs, model = their_offline("DPO", tmp_path, lora, rows, beta=0.5, **shared | their_own)
    trainer = make_offline("dpo", model, beta=0.5, max_tokens_per_pass=150, **shared | our_own)
    ours, expected = assert_same_step(trainer, theirs, features)
    for name in ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies", "logps/chosen"):
        assert ours[name] == pytest.approx(expected[name], abs=1e-3)
