"""SFT and DPO: their rows, what they train on, and their runs."""

import csv
import json
import math
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import assert_same, assert_same_gradients

from swift import RLHFArguments, SftArguments, rlhf_main, sft_main
from swift.cli.main import main
from swift.dataset.forms import preference_dialogues, standard_row
from swift.utils import UserError


def said(role, text, **more):
    return {"role": role, "content": text, **more}


ASKED, GOOD, BAD = said("user", "Hi?"), said("assistant", "Yes"), said("assistant", "No")


@pytest.fixture
def run(files, tmp_path):
    def train(kind, rows=None, **overrides):
        flags = {"model": files["model"], "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows or tiny.pairs())}
        flags |= {"output_dir": tmp_path / "out", "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
        flags |= {"max_steps": 4, "logging_steps": 1, "learning_rate": 1e-2, "report_to": "none", "use_cpu": True}
        return (
            sft_main(SftArguments(**flags | overrides))
            if kind == "sft"
            else rlhf_main(RLHFArguments(**flags | overrides))
        )

    return train


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASKED, GOOD], "rejected_response": "No"},
        {"messages": [ASKED, GOOD], "rejected_response": [BAD]},
        {"messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]},
        {"Query": "Hi?", "Response": "Yes", "Rejected_Response": "No"},
        {"prompt": "Hi?", "chosen": "Yes", "rejected": "No"},
        {"prompt": "Hi?", "answer": "42", "chosen": "Yes", "rejected": "No"},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"chosen": json.dumps([ASKED, GOOD]), "rejected": json.dumps([ASKED, BAD])},
        {"prompt": "Hi?", "messages": [ASKED, GOOD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {
            "conversations": [{"from": "human", "value": "Hi?"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": BAD,
        },
    ],
)
@pytest.mark.parametrize("system", [[], [said("system", "Be brief.")]])
def test_forms_of_a_pair(record, system):
    row = standard_row(record | {"system": "Be brief." if system else None}, {})
    assert preference_dialogues(row) == ([*system, ASKED, GOOD], [*system, ASKED, BAD])


def test_a_rejected_response_stands_for_the_calls_of_tools_too():
    calling = [said("tool_call", '{"name": "look"}'), said("tool_response", "Seen")]
    row = standard_row({"messages": [ASKED, *calling, GOOD], "rejected_response": "No"}, {})
    assert preference_dialogues(row) == (row["messages"], [ASKED, BAD])


def test_a_table_of_pairs_trains_as_its_jsonl_does(run, tmp_path):
    rows = [{"Prompt": f"{n}?", "Chosen": "a, b\nc" * (n + 1), "Rejected": str(n)} for n in range(4)]
    with (tmp_path / "pairs.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([list(rows[0]), *(row.values() for row in rows)])
    results = run("dpo", rows), run("dpo", dataset=tmp_path / "pairs.csv")
    assert len({result["log_history"][-1]["loss"] for result in results}) == 1


def dense_sum(model, template, messages, ends):
    turns = [template.encode_turn({"messages": messages}, end) for end in ends]
    return sum(
        tiny.chosen(tiny.dense_logps(model, t.prompt_ids, t.token_ids, 1), t.token_ids).sum() for t in turns
    ), sum(len(turn.token_ids) for turn in turns)


@pytest.mark.parametrize(
    ("loss_scale", "left_out", "ends"),
    [(None, None, [2, 4, 6]), ("last_round", None, [6]), (None, 3, [2, 6]), (None, 5, [2, 4])],
)
def test_sft_trains_the_replies_that_are_asked_for(make_offline, template, loss_scale, left_out, ends):
    messages = [ASKED, GOOD, ASKED, said("assistant", "Maybe"), ASKED, BAD]
    messages = [one | ({"loss": False} if place == left_out else {}) for place, one in enumerate(messages)]
    model = tiny.model()
    total, count = dense_sum(model, template, messages, ends)
    result = make_offline("sft", model, [{"messages": messages}], loss_scale=loss_scale).train()
    assert result["log_history"][0]["loss"] == pytest.approx(-total.item() / count, rel=1e-5)


def test_dpo_trains_from_where_the_dialogues_part(make_offline, template):
    chosen, rejected = (
        [ASKED, GOOD, ASKED, one, said("user", "Sure?"), GOOD] for one in (said("assistant", "Ok"), BAD)
    )
    model = tiny.model()
    expected = [dense_sum(model, template, one, [4, 6])[0].item() for one in (chosen, rejected)]
    line = make_offline("dpo", model, [{"chosen": chosen, "rejected": rejected}]).train()["log_history"][0]
    assert_same([line["logps/chosen"], line["logps/rejected"], line["loss"]], [*expected, math.log(2)])


def test_dpo_smooths_its_labels(make_offline):
    def loss(**flags):
        trainer = make_offline("dpo", tiny.model(lora=True), tiny.pairs()[:1], {"ref_model": tiny.model()}, **flags)
        return trainer.train()["log_history"][0]

    margin = torch.tensor(loss()["rewards/margins"])
    expected = torch.nn.functional.binary_cross_entropy_with_logits(margin, torch.tensor(0.8))
    assert abs(margin) > 0.1 and loss(label_smoothing=0.2)["loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_the_gradient_does_not_depend_on_the_layout(make_offline, kind):
    def step(**flags):
        seen = tiny.Gradients()
        line = make_offline(kind, tiny.model(lora=True), parts={"callbacks": [seen]}, **flags).train()["log_history"][0]
        return seen.found, line

    expected, shared = step()
    for flags in [{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}, {"max_tokens_per_pass": 1}]:
        assert_same_gradients(step(**flags)[0], expected)
    gradients, plain = step(share_prefixes=False)
    assert_same_gradients(gradients, expected)
    assert shared["tokens/computed"] < shared["tokens/unshared"] == plain["tokens/unshared"] <= plain["tokens/computed"]
    assert kind == "sft" or shared["tokens/computed"] < 0.5 * shared["tokens/unshared"]


@pytest.mark.parametrize(("kind", "tuner"), [("sft", "lora"), ("dpo", "lora"), ("dpo", "full")])
def test_a_run_learns_and_resumes_bit_for_bit(run, kind, tuner, tmp_path):
    flags = {"tuner_type": tuner, "save_steps": 2, "val_dataset": tmp_path / "rows.jsonl"}
    whole = run(kind, **flags)
    first, last = (line["eval_loss"] for line in whole["log_history"] if "eval_loss" in line)
    assert last < first and whole["best_metric"] == last
    folder = Path(whole["last_model_checkpoint"])
    resumed = run(kind, resume_from_checkpoint=folder.with_name("checkpoint-2"), **flags)
    weights = [load_file(next(Path(one["last_model_checkpoint"]).glob("*.safetensors"))) for one in (whole, resumed)]
    assert_same(*weights, tolerance=0)
    assert (folder.parent / "report.html").is_file()


def test_lora_dropout_acts_in_sft_alone_and_not_in_its_evaluation(run, tmp_path):
    def losses(kind, dropout):
        adapter = tmp_path / f"adapter-{dropout}"
        tiny.with_lora(tiny.model(), lora_dropout=dropout).save_pretrained(adapter)
        lines = run(kind, adapters=adapter, learning_rate=0, max_steps=1, val_dataset=tmp_path / "rows.jsonl")[
            "log_history"
        ]
        return lines[0]["loss"], lines[1]["eval_loss"]

    (with_it, evaluated), (without, expected) = losses("sft", 0.5), losses("sft", 0.0)
    assert with_it != without and evaluated == expected
    assert losses("dpo", 0.5) == losses("dpo", 0.0)
    config = Path(run("sft")["last_model_checkpoint"], "adapter_config.json")
    assert json.loads(config.read_text())["lora_dropout"] == 0.05


def test_a_cut_prompt_is_the_same_for_both_replies(make_offline, template):
    rows = [{"prompt": "long " * 30, "chosen": "a" * 20, "rejected": "b"}]
    short = type(template)(template.tokenizer, max_length=60, truncation_strategy="left")
    chosen, rejected = make_offline("dpo", tiny.model(), rows, {"template": short}).next_samples(1, with_reply=True)
    assert chosen.prompt_token_ids == rejected.prompt_token_ids and len(chosen.prompt_token_ids) == 60 - 21


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_few_unusable_rows_are_skipped_and_counted(run, kind):
    rows = [*tiny.pairs(), {"query": "No reply"}]
    assert run(kind, rows)["log_history"][-1]["rejected_rows"] >= 1
    with pytest.raises(UserError, match="line 13"):
        run(kind, rows, strict=True)


@pytest.mark.parametrize(
    ("kind", "rows", "flags", "message"),
    [
        ("dpo", tiny.rows(), {}, "line 1 is no preference pair"),
        ("dpo", [{"prompt": "a", "chosen": "b", "rejected": [ASKED]}], {}, "rejected column that does not end in"),
        ("dpo", [tiny.pairs()[0] | {"rejected_images": ["a.png"]}], {}, "rejected_images, which is not supported"),
        ("dpo", None, {"reward_funcs": "format"}, "--reward_funcs needs --rlhf_type"),
        ("sft", [{"query": "a"}], {}, "line 1 has no response"),
        ("sft", [{"messages": [ASKED, GOOD | {"loss_scale": 2}]}], {}, "loss_scale, which is not supported"),
        ("sft", None, {"max_length": 5}, "Every training row is too long"),
        ("sft", None, {"beta": 1}, "Unknown flag --beta"),
    ],
)
def test_bad_input_fails_before_weights_load(run, kind, rows, flags, message, monkeypatch):
    monkeypatch.setattr("swift.pipelines.models.load_model", lambda *args, **options: pytest.fail("weights loaded"))
    with pytest.raises(UserError, match=message):
        run(kind, rows, **flags)


def test_dpo_says_which_flags_do_nothing(run, log):
    run("dpo", temperature=0.5, use_vllm=True, lora_dropout=0.1, num_generations=2, dry_run=True)
    assert len([line for line in log.messages if "has no effect" in line]) == 4


@pytest.mark.parametrize("command", ["sft", "rlhf"])
def test_a_dry_run_from_yaml(command, files, tmp_path, capsys):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.pairs())
    (tmp_path / "run.yaml").write_text(f"model: {files['model']}\ndataset: {rows}\ndry_run: true")
    assert main([command, str(tmp_path / "run.yaml")]) == 0
    printed = capsys.readouterr().out
    assert "12 usable" in printed and f"= 16 {'rows' if command == 'sft' else 'pairs'}" in printed


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_rows_with_images(run, kind, tmp_path):
    model = tiny.save(tmp_path / "seeing", family="idefics3")
    rows = [
        row | {"rejected_response": "No", "images": list(map(tiny.as_base64, row["images"]))}
        for row in tiny.pictured_rows()
    ]
    fast, plain = (
        run(kind, rows, model=model, share_prefixes=on, lora_dropout=0)["log_history"] for on in (True, False)
    )
    assert_same([line["loss"] for line in fast], [line["loss"] for line in plain], 1e-3)
