"""The default reference of GRPO and DPO is the policy as training starts."""

import math
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import tiny
import torch
from tiny import assert_same

from swift import RLHFArguments, rlhf_main
from swift.pipelines.assembly import build_trainer


def list_metric(summary, name):
    return [line[name] for line in summary["log_history"] if name in line]


@pytest.mark.parametrize(
    "options", [{}, {"init_lora_weights": True, "bias": "all"}, {"modules_to_save": ["lm_head"]}], ids=str
)
def test_grpo_matches_a_run_with_an_explicit_copy(make_trainer, options):
    kl_by_run = []
    for is_explicit in (False, True):
        model = tiny.with_lora(tiny.model(attention_bias=True), **options)
        parts = {"ref_model": deepcopy(model)} if is_explicit else {}
        trainer = make_trainer(model, parts=parts, max_steps=2, logging_steps=1, learning_rate=0.01)
        kl_by_run.append(list_metric(trainer.train(), "kl"))
    assert kl_by_run[0][0] < 1e-9 < kl_by_run[0][1]
    assert_same(*kl_by_run)


def test_dpo_starts_with_no_margin(make_offline):
    (loss,) = list_metric(make_offline("dpo", tiny.model(lora=True)).train(), "loss")
    assert loss == pytest.approx(math.log(2), abs=1e-5)


def test_null_ref_context_restores_the_initial_adapter(make_trainer):
    trainer, ids = make_trainer(tiny.model(lora=True), learning_rate=0.05), torch.arange(9, device=tiny.DEVICE)[None]
    initial_logits = trainer.model(ids).logits
    trainer.train()
    trained_logits = trainer.model(ids).logits
    with pytest.raises(KeyError), trainer.null_ref_context():
        assert_same(trainer.model(ids).logits, initial_logits)
        raise KeyError
    assert torch.equal(trainer.model(ids).logits, trained_logits)
    assert not torch.allclose(trained_logits, initial_logits, atol=1e-2)


@pytest.mark.parametrize("has_initial_adapter", [True, False])
def test_a_resumed_run_keeps_its_reference_whatever_adapter_it_loads(flags, tmp_path, has_initial_adapter):
    tiny.model(lora=True).save_pretrained(tmp_path / "adapter")
    given = flags(adapters=tmp_path / "adapter" if has_initial_adapter else None, save_steps=1)
    expected = rlhf_main(RLHFArguments(**given))
    assert list_metric(expected, "kl")[0] < 1e-9
    checkpoint = Path(expected["last_model_checkpoint"]).with_name("checkpoint-1")
    actual = rlhf_main(RLHFArguments(**given | {"adapters": checkpoint, "resume_from_checkpoint": checkpoint}))
    assert list_metric(actual, "kl") == list_metric(expected, "kl")


def test_a_format1_run_resumes_without_the_system_text_of_its_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("fixtures") / "format1", tmp_path / "format1"))
    Path("adapter/args.json").write_text('{"system_text": "Be brief."}')
    words = ["run.yaml", "--resume_from_checkpoint", "run/checkpoint-1"]
    expected = tiny.read_jsonl(Path("run/logging.jsonl"))[-1]
    assert_same(list_metric(rlhf_main(words), "kl"), list_metric(expected, "kl"))


def test_the_command_splits_by_prompt(flags, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "copies.jsonl", tiny.rows() * 4)
    trainer = build_trainer(RLHFArguments(**flags(dataset=dataset, split_dataset_ratio=0.25, dry_run=True)))
    training, validation = ({row["messages"][0]["content"] for row in rows.every()} for rows in trainer.row_sets)
    assert validation and training.isdisjoint(validation)
