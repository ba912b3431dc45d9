"""Config options, models that bring their own code, and the router's loss."""

import json
import sys
from pathlib import Path

import pytest
import tiny
import torch
from tiny import assert_same_gradients

from swift import RLHFArguments, get_model_processor, rlhf_main
from swift.model.loading import default_dtype
from swift.utils import UserError

# A family that transformers has never seen. If it leaks, each token is mixed with those packed before it.
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class NewConfig(LlamaConfig):
    model_type = "new"

class NewForCausalLM(LlamaForCausalLM):
    config_class = NewConfig

    def __init__(self, config):
        super().__init__(config)
        if config.leaks:
            self.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
"""


def run(flags):
    return rlhf_main(RLHFArguments(**flags))


@pytest.mark.parametrize("leaks", [False, True])
def test_a_family_with_its_own_code_needs_trust_and_is_checked(flags, tmp_path, log, monkeypatch, leaks):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    folder = Path(tiny.save(tmp_path / f"new_{leaks}"))
    (folder / "new.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "new.NewConfig", "AutoModelForCausalLM": "new.NewForCausalLM"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "new", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config | {"leaks": leaks}))
    given = flags("gkd", model=folder, lmbda=0)
    with pytest.raises(UserError, match="give --trust_remote_code true"):
        run(given)
    assert run(given | {"trust_remote_code": True})["global_step"] == 2
    assert ("NewForCausalLM runs on padded rows, with no sharing: the tree gave other" in log.text) == leaks


def test_config_options_reach_the_model(flags, files):
    given = flags(tuner_type="full", config_overrides='{"rms_norm_eps": 0.5}')
    assert get_model_processor(run(given)["last_model_checkpoint"])[0].model.norm.variance_epsilon == 0.5
    assert get_model_processor(files["model"], rms_norm_eps=0.25)[0].model.norm.variance_epsilon == 0.25
    with pytest.raises(UserError, match="Did you mean rms_norm_eps"):
        run(flags(config_overrides='{"rms_norm_epsilon": 1}'))


def test_the_default_type_may_stand_in_the_text_config_alone(monkeypatch):
    monkeypatch.setattr("swift.model.loading.has_fast_bf16", lambda device: True)
    config = tiny.model("qwen3_vl").config
    config.dtype, config.text_config.dtype = None, torch.bfloat16
    assert default_dtype(config, tiny.DEVICE) == torch.bfloat16


def test_an_mxfp4_checkpoint_is_unpacked_and_trains(flags, tmp_path):
    folder = Path(tiny.save_mxfp4(tmp_path / "packed", intermediate_size=32))
    trained = get_model_processor(run(flags(model=folder, tuner_type="full"))["last_model_checkpoint"])[0]
    before, after = (one.model.layers[0].mlp.experts.down_proj for one in (get_model_processor(folder)[0], trained))
    assert 0 < (before - after).abs().max() < 0.05


@pytest.mark.parametrize("share_prefixes", [True, False])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_routers_loss_is_the_familys_own_over_distinct_tokens(make_trainer, family, share_prefixes):
    def gradients(**options):
        model, found = tiny.model(family, **options), tiny.Gradients()
        settings = {"lmbda": 0, "per_device_train_batch_size": 4, "share_prefixes": share_prefixes}
        trainer = make_trainer(model, tiny.model(seed=1), rows=tiny.rows(1), parts={"callbacks": [found]}, **settings)
        return trainer, trainer.train()["log_history"][0], found.found

    trainer, _, without = gradients()
    _, line, with_it = gradients(output_router_logits=True, router_aux_loss_coef=0.5)
    model, ids = tiny.model(family), trainer.draw(with_reply=True)[0].encoded["input_ids"][:-1]
    loss = model(torch.tensor([ids], device=tiny.DEVICE), output_router_logits=True).aux_loss
    (0.5 * loss).backward()
    expected = tiny.gradients(model)
    assert line["router_aux_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradients({name: with_it[name] - without[name] for name in expected}, expected, share=1e-3)


def test_a_model_with_no_such_loss_refuses_the_flag(make_trainer):
    with pytest.raises(UserError, match="which LlamaForCausalLM lacks"):
        make_trainer(tiny.model(), router_aux_loss_coef=0.1)
