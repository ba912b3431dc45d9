"""Every kind of teacher, in GKD and in GRPO, against the stock models' dense logits."""

from copy import deepcopy

import pytest
import tiny
import torch
from peft import PeftModel
from tiny import UNEVEN, assert_same, assert_same_gradients, chosen, dense_logps, gradients

from swift import GKDConfig, GKDTrainer, RLHFArguments, rlhf_main
from swift.dataset.row_sets import CHECKED_ROWS
from swift.pipelines.assembly import build_trainer
from swift.utils.errors import UserError


def teacher_prompt(template, sample):
    hint = sample.extra.get("teacher_prompt")
    return (
        template.encode_prompt({"messages": [{"role": "user", "content": hint}]}) if hint else sample.prompt_token_ids
    )


def check_gkd(trainer, teacher, top_k=None, sft_alpha=0):
    """`teacher` is a separate model that should act as the trainer's does. The loss is KL(teacher, student)."""
    samples, student, losses = trainer.roll_out(outlives_step=False), trainer.model, []
    for sample in samples:
        response = sample.response_token_ids
        log_q = dense_logps(student, sample.prompt_token_ids, response)
        log_p = dense_logps(teacher, teacher_prompt(trainer.template, sample), response).detach()
        if top_k:
            ids = log_p.topk(top_k).indices
            log_p, log_q = (side.gather(-1, ids) - side.gather(-1, ids).logsumexp(-1, True) for side in (log_p, log_q))
        supervised = -chosen(dense_logps(student, sample.prompt_token_ids, response, temperature=1), response)
        losses.append((log_p.exp() * (log_p - log_q)).sum(-1) + sft_alpha * supervised)
    loss = torch.cat(losses).mean()
    loss.backward()
    expected = gradients(student)
    trainer.backward(samples)
    assert_same(trainer.metrics.flush()["loss"], loss.item())
    assert_same_gradients(gradients(student), expected)
    return samples


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize(("lmbda", "top_k", "sft_alpha"), [(1, 5, 0), (0, 5, 0.3), (0, None, 0.3)])
def test_top_k_and_the_supervised_term(make_trainer, lora, lmbda, top_k, sft_alpha):
    student, teacher = (
        tiny.model(lora=lora, vocab_size=264, **UNEVEN),
        tiny.model(seed=1, hidden_size=48, vocab_size=272),
    )
    trainer = make_trainer(student, teacher, beta=0, lmbda=lmbda, gkd_logits_topk=top_k, sft_alpha=0.3)
    check_gkd(trainer, teacher, top_k, sft_alpha)


@pytest.mark.parametrize("lmbda", [0, 1])
@pytest.mark.parametrize(
    "settings", [{}, {"max_tokens_per_pass": 60, "offload_teacher_model": True}, {"share_prefixes": False}], ids=str
)
def test_the_teacher_reads_its_own_prompt_where_a_row_has_one(make_trainer, lmbda, settings):
    teacher = tiny.model(seed=1)
    trainer = make_trainer(
        tiny.model(lora=True, **UNEVEN), teacher, rows=tiny.hinted_rows(), beta=0, lmbda=lmbda, **settings
    )
    samples = check_gkd(trainer, teacher)
    assert {bool(sample.teacher_messages) for sample in samples} == {True, False}


def test_with_no_teacher_the_model_teaches_itself(template, tmp_path):
    config = GKDConfig(
        output_dir=tmp_path, beta=0, lmbda=1, max_completion_length=9, learning_rate=0.01, max_steps=1, report_to="none"
    )
    trainer = GKDTrainer(tiny.model(), args=config, template=template, train_dataset=tiny.hinted_rows())
    trainer.train()
    check_gkd(trainer, deepcopy(trainer.model))


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["q_proj", "lm_head"]}], ids=str
)
def test_the_adapter_free_base_teaches_without_a_copy(make_trainer, options):
    student = tiny.with_lora(tiny.model(tie_word_embeddings=False), **options)
    trainer = make_trainer(student, student, beta=0, learning_rate=0.01)
    trainer.train()
    assert trainer.teacher.policy is trainer.policy
    check_gkd(trainer, tiny.model(tie_word_embeddings=False))


@pytest.mark.parametrize(
    "change", [{"teacher_model": None}, {"teacher_model": None, "tuner_type": "full"}, {}], ids=str
)
def test_teacher_adapters(flags, files, tmp_path, change):
    name = files["model" if change else "teacher_model"]
    base = type(tiny.model()).from_pretrained(name).to(tiny.DEVICE)
    tiny.with_lora(deepcopy(base)).save_pretrained(tmp_path / "adapter")
    given = flags("gkd", beta=0, teacher_adapters=tmp_path / "adapter", use_cpu=False, **change)
    trainer = build_trainer(RLHFArguments(**given))
    assert trainer.teacher.is_separate == (change != {"teacher_model": None})
    checkpoint = trainer.train()["last_model_checkpoint"]
    check_gkd(trainer, PeftModel.from_pretrained(base, tmp_path / "adapter"))
    assert not [path for path in trainer.last_checkpoint.iterdir() if path.is_dir()], checkpoint


def test_the_teachers_eos_stops_sampling_too(make_trainer):
    assert 7 in make_trainer(tiny.model(), tiny.model(seed=1, eos_token_id=7)).sampling.stop_ids


def test_a_teachers_view_stays_within_its_context(make_trainer, log):
    rows = [{"query": "q", "teacher_prompt": "long " * 20}, *[{"query": "r"}] * 9]
    teacher = tiny.model("gpt2", max_position_embeddings=64)
    trainer = make_trainer(tiny.model(), teacher, rows=rows, lmbda=1, dataset_shuffle=False)
    assert trainer.train()["log_history"][0]["overlong_rows"] > 0
    assert "The teacher's view of train_dataset[0]" in log.text


@pytest.mark.parametrize("has_model", [True, False])
def test_grpo_with_a_teacher_alone(make_trainer, template, has_model):
    student = tiny.model(lora=True, **UNEVEN)
    teacher = tiny.model(seed=1) if has_model else student
    settings = {"rewards": None, "num_generations": 1, "beta": 0, "teacher_kl_coef": 0.5, "rows": tiny.hinted_rows()}
    trainer = make_trainer(student, parts={"teacher_model": teacher if has_model else None}, **settings)
    samples = trainer.roll_out(outlives_step=False)
    for sample in samples:
        response = sample.response_token_ids
        own = chosen(dense_logps(student, sample.prompt_token_ids, response), response)
        taught = chosen(dense_logps(teacher, teacher_prompt(template, sample), response), response)
        (-(0.5 * (taught - own)).detach() * own / len(samples)).mean().backward()
    expected = gradients(student)
    trainer.backward(samples)
    assert_same_gradients(gradients(student), expected)


def test_grpo_moves_toward_its_teacher(flags, files):
    given = flags(reward_funcs=None, teacher_model=files["teacher_model"], val_dataset=files["dataset"], beta=0)
    result = rlhf_main(RLHFArguments(**given | {"max_steps": 40, "save_steps": 10, "logging_steps": 40}))
    scores = [line["eval_teacher_kl"] for line in result["log_history"] if "eval_teacher_kl" in line]
    assert result["best_metric"] == min(scores) < scores[0]


def test_a_run_with_an_offloaded_teacher_saves_and_resumes(flags):
    given = flags("gkd", offload_teacher_model=True, use_cpu=False)
    checkpoint = rlhf_main(RLHFArguments(**given))["last_model_checkpoint"]
    assert rlhf_main(RLHFArguments(**given | {"max_steps": 3}, resume_from_checkpoint=checkpoint))["global_step"] == 3


def test_signals_that_would_be_lost_are_named(flags, files, make_trainer, log):
    rlhf_main(RLHFArguments(**flags("gkd", teacher_model=files["model"], dataset=files["hinted_dataset"])))
    assert "nothing to teach" not in log.text
    rlhf_main(RLHFArguments(**flags("gkd", teacher_model=files["model"])))
    rlhf_main(RLHFArguments(**flags(teacher_model=files["teacher_model"], num_generations=1)))
    rows = [{"query": "q"}] * 2 * CHECKED_ROWS
    make_trainer(tiny.model(), rows=[rows[0], tiny.hinted_rows()[1], *rows], dataset_shuffle=False).train()
    for text in (
        "nothing to teach",
        "rewards are only logged",
        "train_dataset[1] has a teacher_prompt that is not used",
    ):
        assert text in log.text


def test_a_teacher_with_a_larger_vocabulary_and_no_tokenizer_is_refused(make_trainer):
    with pytest.raises(UserError, match="vocabulary of 4000 tokens"):
        make_trainer(tiny.model(), tiny.model(vocab_size=4000))
