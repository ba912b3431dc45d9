"""What training, inference and export take from a checkpoint: prompting, tools, added tokens and the base model."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import tiny
import torch
from tiny import assert_same
from transformers import AutoModelForCausalLM, AutoTokenizer

from swift import (
    ExportArguments,
    InferArguments,
    RLHFArguments,
    SftArguments,
    export_main,
    get_model_processor,
    get_template,
    infer_main,
)
from swift.model.fingerprint import compute_fingerprint, is_same_base
from swift.pipelines.assembly import build_trainer
from swift.pipelines.infer import Inference
from swift.pipelines.plugins import import_plugin
from swift.rollout.tools import tools
from swift.utils import UserError

NEW_TOKENS = ["<open>", "<close>"]


@pytest.fixture(autouse=True)
def register_reward(files):
    import_plugin(files["external_plugins"])


@pytest.fixture
def train_sft(files, tmp_path):
    def train(**overrides):
        settings = {"model": files["model"], "dataset": files["dataset"], "output_dir": tmp_path / "sft"}
        settings |= {"max_steps": 1, "gradient_accumulation_steps": 1, "learning_rate": 0.01, "lora_dropout": 0}
        trainer = build_trainer(SftArguments(**settings | overrides, report_to="none", use_cpu=True))
        return trainer, trainer.train()["last_model_checkpoint"]

    return train


def assert_exports_and_samples(model, checkpoint, dataset, tmp_path):
    exported = export_main(ExportArguments(adapters=checkpoint, merge_lora=True))
    ids = AutoTokenizer.from_pretrained(exported)("<open>a<close>", return_tensors="pt")["input_ids"]
    assert ids[0, ::2].tolist() == [tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + 1]
    assert_same(AutoModelForCausalLM.from_pretrained(exported)(ids).logits, model.cpu().eval()(ids).logits)
    settings = {"val_dataset": f"{dataset}#2", "max_new_tokens": 3, "result_path": tmp_path / "results.jsonl"}
    sampled = [infer_main(InferArguments(**one, **settings)) for one in ({"adapters": checkpoint}, {"model": exported})]
    assert sampled[0] == sampled[1]


@pytest.mark.parametrize(("tuner_type", "flag"), [("lora", "adapters"), ("full", "model")])
def test_training_from_a_checkpoint_keeps_its_system_text(train_sft, flags, tuner_type, flag):
    _, checkpoint = train_sft(system="Be brief.", tuner_type=tuner_type)
    for overrides, expected in [({}, "Be brief."), ({"system": "Other."}, "Other."), ({"load_args": False}, None)]:
        trainer = build_trainer(RLHFArguments(**flags(dry_run=True, **{flag: checkpoint}, **overrides)))
        assert trainer.template.default_system == expected


def test_use_chat_template_false_holds_in_training_and_in_inference(train_sft):
    trainer, checkpoint = train_sft(use_chat_template=False)
    row = {"messages": [{"role": "user", "content": "2 + 2 ="}]}
    for template in (trainer.template, Inference(InferArguments(adapters=checkpoint)).template):
        assert template.render_prompt(row) == "2 + 2 ="


@pytest.mark.parametrize("is_python_api", [True, False])
def test_inference_uses_the_tools_of_the_checkpoint(make_trainer, files, monkeypatch, is_python_api):
    def double(number: int):
        """Doubles a number.

        Args:
            number: Any.
        """
        return 2 * number

    model, tokenizer = get_model_processor(files["model"])
    monkeypatch.setitem(tools, "double", double)
    parts = {"template": get_template(tokenizer, agent_template="react_grpo"), "tools": [double] * is_python_api}
    settings = {"tools": [] if is_python_api else ["double"], "max_turns": 2, "save_strategy": "steps", "beta": 0}
    trainer = make_trainer(tiny.with_lora(model), parts=parts, rows=tiny.rows(1), max_completion_length=1, **settings)
    checkpoint = trainer.train()["last_model_checkpoint"]
    for source in ({"adapters": checkpoint}, {"model": export_main(["--adapters", checkpoint, "--merge_lora"])}):
        job = Inference(InferArguments(**source))
        assert (job.template.tools, job.args.max_turns) == (trainer.template.tools, 2)
    monkeypatch.delitem(tools, "double")
    with pytest.raises(UserError, match="trained with the tool double"):
        Inference(InferArguments(adapters=checkpoint))


def test_a_replaced_base_model_is_refused(train_sft, files, tmp_path):
    base = shutil.copytree(files["model"], tmp_path / "base")
    _, checkpoint = train_sft(model=base, save_only_model=True, config_overrides={"rms_norm_eps": 0.5})
    tiny.save(base, seed=1)
    with pytest.raises(UserError, match="are not those that"):
        export_main(ExportArguments(adapters=checkpoint, merge_lora=True))
    assert not Path(f"{checkpoint}-merged").exists()
    with pytest.raises(UserError, match="are not those that"):
        Inference(InferArguments(adapters=checkpoint))
    exported = export_main(ExportArguments(adapters=checkpoint, model=files["model"], merge_lora=True))
    assert AutoModelForCausalLM.from_pretrained(exported).config.rms_norm_eps == 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fingerprint_ignores_adapters_and_dtype_but_not_a_changed_matrix(dtype):
    saved = compute_fingerprint(tiny.with_lora(tiny.model().to(dtype), modules_to_save=["norm"]))
    model = tiny.model()
    assert is_same_base(saved, compute_fingerprint(model))
    model.model.layers[1].mlp.up_proj.weight.data *= 1.01
    assert not is_same_base(saved, compute_fingerprint(model))


@pytest.mark.parametrize(
    ("padding", "options"),
    [
        (64, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (None, {"trainable_token_indices": [tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + 1]}),
        (None, {}),
    ],
)
def test_an_adapter_with_added_tokens_is_exported_and_sampled(make_offline, files, tmp_path, padding, options):
    model, tokenizer = get_model_processor(files["model"])
    tokenizer.add_tokens(NEW_TOKENS, special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=padding)
    model, parts = tiny.with_lora(model, **options), {"template": get_template(tokenizer)}
    checkpoint = make_offline("sft", model, parts=parts, save_strategy="steps").train()["last_model_checkpoint"]
    with nullcontext() if options else pytest.raises(UserError, match="has 261 tokens, but no embeddings"):
        assert_exports_and_samples(model, checkpoint, files["dataset"], tmp_path)


def test_new_special_tokens_are_trained_and_kept(train_sft, flags, files, tmp_path):
    (tmp_path / "tokens.txt").write_text("<close>\n")
    dataset = tiny.write_jsonl(tmp_path / "tagged.jsonl", [{"query": "Well?", "response": "<open>a<close>"}])
    trainer, checkpoint = train_sft(dataset=dataset, new_special_tokens=["<open>", str(tmp_path / "tokens.txt")])
    for layer in (trainer.model.get_input_embeddings(), trainer.model.get_output_embeddings()):
        assert not torch.equal(*layer.weight[-2:])
    assert_exports_and_samples(trainer.model, checkpoint, files["dataset"], tmp_path)
    summary = build_trainer(RLHFArguments(**flags(adapters=checkpoint, max_steps=1))).train()
    assert summary["log_history"][0]["kl"] < 1e-9
    for overrides, message in [
        ({"new_special_tokens": "<third>"}, "<third>, which the adapter"),
        ({"ref_model": files["model"]}, "has embeddings for 259 tokens"),
        ({"use_vllm": True}, "without embeddings for the added tokens"),
    ]:
        with pytest.raises(UserError, match=message):
            build_trainer(RLHFArguments(**flags(adapters=checkpoint, **overrides)))


@pytest.mark.parametrize(("family", "expected"), [("qwen3_moe", 0), ("gpt_oss", 0.05)])
def test_the_default_dropout_is_off_only_where_fused_experts_are_adapted(train_sft, tmp_path, family, expected):
    trainer, _ = train_sft(model=tiny.save(tmp_path / "experts", family=family), lora_dropout=None)
    assert trainer.model.peft_config["default"].lora_dropout == expected
