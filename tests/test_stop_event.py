"""A student and a teacher that end replies with different tokens."""

import pytest
import serving
import tiny
import torch
from tiny import assert_same, assert_same_gradients, dense_logps, gradients

from swift.rl_core.losses import TopK, distillation_loss

STOP_IDS = [0, 2]


def merge_stop_tokens(logps):
    """The stop event first, and then the other tokens."""
    return torch.cat([logps[:, STOP_IDS].logsumexp(-1, keepdim=True), logps[:, 1:2], logps[:, 3:]], -1)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("teacher_kind", ["dense", "top_k", "remote"])
def test_sides_that_differ_only_in_their_stop_token_have_no_divergence(beta, teacher_kind):
    student = torch.tensor([[0.6, 0.2, 0.01, 0.15, 0.04], [0.02, 0.5, 0.03, 0.3, 0.15]]).log().requires_grad_()
    teacher = student.detach()[:, [2, 1, 0, 3, 4]]
    if teacher_kind == "remote":
        teacher = TopK(*reversed(teacher.topk(5)))
    options = {"beta": beta, "top_k": 3 if teacher_kind == "top_k" else None}
    compute_loss = torch.compile(distillation_loss, fullgraph=True, backend="eager")
    torch.compiler.reset()
    loss = compute_loss(student.log_softmax(-1), teacher, None, stop_ids_S=torch.tensor(STOP_IDS), **options)
    assert_same(loss, torch.zeros(2), 1e-6)
    assert_same(torch.autograd.grad(loss.sum(), student)[0], torch.zeros(2, 5), 1e-6)
    assert distillation_loss(student, teacher, None, **options)[0] > 0.1


@pytest.mark.parametrize(
    ("student_eos", "teacher_eos", "expected"), [(0, 0, []), (0, 2, STOP_IDS), ([2, 0], 0, STOP_IDS), (0, 7, [0, 2, 7])]
)
def test_stop_tokens_are_merged_only_if_they_differ(make_trainer, student_eos, teacher_eos, expected):
    trainer = make_trainer(tiny.model(eos_token_id=student_eos), tiny.model(eos_token_id=teacher_eos), dry_run=True)
    assert list(trainer.merged_stop_ids) == expected


def test_gkd_has_the_gradient_of_the_merged_divergence(make_trainer):
    student, teacher = tiny.model(), tiny.model(seed=1, eos_token_id=2)
    trainer = make_trainer(student, teacher, beta=1, lmbda=0)
    samples, losses = trainer.roll_out(outlives_step=False), []
    for sample in samples:
        log_q, log_p = (
            merge_stop_tokens(dense_logps(side, sample.prompt_token_ids, sample.response_token_ids))
            for side in (student, teacher)
        )
        losses.append((log_q.exp() * (log_q - log_p)).sum(-1))
    torch.cat(losses).mean().backward()
    expected = gradients(student)
    trainer.backward(samples)
    assert_same_gradients(gradients(student), expected)


def test_the_teacher_term_of_grpo_is_the_log_ratio_of_the_stop_event(make_trainer):
    student, teacher = tiny.model(), tiny.model(seed=1, eos_token_id=2)
    trainer = make_trainer(student, parts={"teacher_model": teacher}, beta=0, max_completion_length=60)
    samples = trainer.roll_out(outlives_step=True)
    assert {sample.finish_reason for sample in samples} == {"stop", "length"}
    for sample in samples:
        response = sample.response_token_ids
        log_q, log_p = (dense_logps(side, sample.prompt_token_ids, response).detach() for side in (student, teacher))
        expected = tiny.chosen(log_p - log_q, response)
        if sample.finish_reason == "stop":
            expected[-1] = (merge_stop_tokens(log_p) - merge_stop_tokens(log_q))[-1, 0]
        assert_same(torch.tensor(sample.teacher_logprobs - sample.old_logprobs), expected.cpu())


def test_a_remote_teacher_merges_stop_tokens_as_a_local_one_does(make_trainer, tmp_path):
    directory, results = tiny.save(tmp_path / "teacher", seed=1, eos_token_id=2), []
    with serving.in_thread(directory, False) as url:
        for parts, more in [
            ({"teacher_model": tiny.model(seed=1, eos_token_id=2)}, {}),
            ({}, {"teacher_model_server": url}),
        ]:
            trainer = make_trainer(tiny.model(), parts=parts, beta=0, max_completion_length=60, **more)
            trainer.accumulate_gradients()
            results.append(gradients(trainer.model))
            assert trainer.merged_stop_ids == STOP_IDS
    assert_same_gradients(*results)
