"""Vision-language models: rows with images, and every fast path against the stock model with the processor's inputs."""

import io
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import families
import pytest
import tiny
import torch
from PIL import Image
from safetensors.torch import load_file
from tiny import DEVICE, assert_same, assert_same_gradients, gradients

from swift import RLHFArguments, get_model_processor, get_template, load_dataset, rlhf_main
from swift.dataset.row_sets import as_rows
from swift.infer_engine.chat_engine import built_in_engine
from swift.model.adapters import language_model, merged_weights
from swift.model.checkpointing import set_gradient_checkpointing, train_without_dropout
from swift.model.probe import build_policy
from swift.pipelines.assembly import build_trainer
from swift.rewards import orms
from swift.rewards.rm_plugin import GenRMPlugin
from swift.rl_core.data import GKDSample
from swift.rl_core.pictures import keyed
from swift.rl_core.requests import GenerationRequest, RequestConfig, SamplingParams
from swift.rlhf_trainers.utils import collate
from swift.utils import UserError

# In Gemma an image's tokens also see those after them.
STEP_ASIDE = ("gemma3",)


def run(flags):
    return rlhf_main(RLHFArguments(**flags))


def samples_of(rows):
    return [GKDSample.from_columns(row) for row in as_rows(rows, "rows")]


def stock_inputs(template, sample):
    images = [Image.open(io.BytesIO(image["bytes"])) for image in sample.images]
    text, processor = template.render_prompt(sample.to_template_dict()), template.picture_reader.processor
    return processor(text=[text], images=[images] if images else None, return_tensors="pt").to(DEVICE)


def stock_logprobs(model, template, sample):
    inputs, reply = stock_inputs(template, sample), template.encode_reply(sample.to_template_dict())
    for name in [name for name in inputs if name.endswith(("_ids", "attention_mask")) and "pixel" not in name]:
        added = reply if name == "input_ids" else [int(name == "attention_mask")] * len(reply)
        inputs[name] = torch.cat([inputs[name], inputs[name].new_tensor([added])], 1)
    return tiny.chosen(model(**inputs).logits[0, -len(reply) - 1 : -1].log_softmax(-1), reply)


@pytest.mark.parametrize("checkpointing", [None, False, True], ids=["off", "on", "reentrant"])
@pytest.mark.parametrize("family", families.VISION)
def test_families_agree_with_the_stock_model_or_step_aside(family, checkpointing):
    model, template = tiny.model(family), get_template(tiny.processor(family))
    samples = samples_of(tiny.pictured_rows())
    expected = torch.cat([stock_logprobs(model, template, sample) for sample in samples])
    (expected * (weights := torch.linspace(-1, 2, len(expected), device=DEVICE))).mean().backward()
    expected_gradients = gradients(model)

    policy = build_policy(model, len(template.tokenizer), examples=template.picture_reader.examples())
    assert policy.uses_tree == (family not in STEP_ASIDE)
    set_gradient_checkpointing(model, checkpointing is not None, {"use_reentrant": checkpointing})
    train_without_dropout(model)
    values = policy(**collate(samples, template, DEVICE)).values
    (values * weights).mean().backward()
    assert_same(values, expected)
    assert_same_gradients(gradients(model), expected_gradients)
    _, first_image, second_image = expected[: 3 * len("Noise .")].chunk(3)
    assert not torch.allclose(first_image, second_image, atol=1e-2)


@pytest.mark.parametrize("family", families.VISION)
def test_greedy_tokens_equal_generate(family):
    model, template = tiny.model(family, lora=True, tie_word_embeddings=False), get_template(tiny.processor(family))
    policy = build_policy(model, len(template.tokenizer), examples=template.picture_reader.examples())
    samples, stops = samples_of(tiny.pictured_rows()) * 2, [template.picture_reader.token_id]
    prompts = [template.encode_with_images(sample.to_template_dict(), True) for sample in samples]
    requests = [GenerationRequest(tuple(keyed(ids, pictures)), 20, 0, pictures) for ids, pictures in prompts]
    engine = built_in_engine(policy, 5)
    engine.load_weights(merged_weights(language_model(model)))
    generations = engine.generate(requests, SamplingParams(top_k=1, stop_ids=frozenset(stops)))
    for sample, (ids, _), generation in zip(samples[:6], prompts, generations[6:], strict=False):
        expected = model.generate(
            **stock_inputs(template, sample), max_new_tokens=20, do_sample=False, eos_token_id=stops
        )
        assert generation.token_ids == expected[0, len(ids) :].tolist()


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_frozen_tower_runs_once_for_each_distinct_image(make_trainer, family):
    model = tiny.with_lora(tiny.model(family), target_modules=["q_proj", "up_proj"])
    parts = {"template": get_template(tiny.processor(family))}
    trainer = make_trainer(
        model,
        rows=tiny.pictured_rows(),
        parts=parts,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=12,
        max_tokens_per_pass=80,
    )
    seen = []
    tower = language_model(model).get_encoder("image")
    tower.register_forward_pre_hook(lambda _, args, kwargs: seen.extend(kwargs["grid_thw"]), with_kwargs=True)
    line = trainer.train()["log_history"][0]
    assert len(seen) == 4  # two single images and a pair, through sampling, the reference and the update
    assert line["sampler_gap/max"] < 1e-4 < line["grad_norm"]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A student, a teacher, and rows whose images are files beside the dataset."""
    folder, rows = tmp_path_factory.mktemp("seeing"), tiny.pictured_rows()
    for number, row in enumerate(rows):
        for index, image in enumerate(row["images"]):
            (folder / f"{number}-{index}.png").write_bytes(image)
        row["images"] = [f"{number}-{index}.png" for index in range(len(row["images"]))]
    return {
        "model": tiny.save(folder / "student", family="qwen3_vl"),
        "teacher_model": tiny.save(folder / "teacher", family="qwen3_vl", seed=1),
        "dataset": tiny.write_jsonl(folder / "rows.jsonl", rows),
    }


def own_flags(flags, seeing, rlhf_type="grpo", **more):
    return flags(rlhf_type, **seeing | ({"teacher_model": None} if rlhf_type == "grpo" else {}) | more)


@pytest.mark.parametrize(("rlhf_type", "more"), [("grpo", {"num_iterations": 2}), ("gkd", {"tuner_type": "full"})])
def test_runs_resume_exactly_with_images_still_to_be_used(flags, seeing, rlhf_type, more):
    given = own_flags(flags, seeing, rlhf_type, max_steps=3, save_steps=1, steps_per_generation=4, **more)
    last = Path(run(given)["last_model_checkpoint"])
    resumed = run(given | {"resume_from_checkpoint": last.with_name("checkpoint-1")})["last_model_checkpoint"]
    assert_same(*(load_file(next(Path(one).glob("*.safetensors"))) for one in (last, resumed)), tolerance=0)
    if rlhf_type == "gkd":
        assert hasattr(get_model_processor(resumed)[1], "image_processor")


@pytest.mark.parametrize("tuner_type", ["lora", "full"])
@pytest.mark.parametrize(
    ("freezing", "trained"),
    [
        ({}, {"llm"}),
        ({"freeze_aligner": False}, {"llm", "aligner"}),
        ({"freeze_vit": False, "freeze_llm": True}, {"vit"}),
    ],
)
def test_freeze_flags(flags, seeing, tuner_type, freezing, trained):
    folder = Path(
        run(own_flags(flags, seeing, tuner_type=tuner_type, weight_decay=0, **freezing))["last_model_checkpoint"]
    )
    before, after = (load_file(next(Path(one).glob("*.safetensors"))) for one in (seeing["model"], folder))
    changed = [name for name, value in after.items() if (value != before.get(name, 0)).any() and "lora_A" not in name]
    assert {"aligner" if "merger" in name else "vit" if "visual" in name else "llm" for name in changed} == trained


def test_a_judge_sees_the_images():
    model, template = tiny.model("qwen3_vl", tie_word_embeddings=False), get_template(tiny.processor("qwen3_vl"))
    judge, rows = GenRMPlugin(model, template), [sample.to_reward_row() for sample in samples_of(tiny.pictured_rows())]
    rows[1]["messages"][-1]["content"] = rows[2]["messages"][-1]["content"] = "A tag of my own: <image>"
    judge.system = "Grade it."
    answers = judge.engine.infer(judge.prepare_rm_inputs(rows), RequestConfig(max_tokens=20, temperature=0))
    assert answers[1].choices[0].token_ids != answers[2].choices[0].token_ids


def test_qlora_spares_the_tower(flags, seeing):
    model = build_trainer(RLHFArguments(**own_flags(flags, seeing, quant_method="bnb", quant_bits=4))).model
    quantised = [name for name, weight in model.named_parameters() if not weight.is_floating_point()]
    assert quantised and all("language_model.layers" in name for name in quantised)


def test_a_folder_with_no_processor_trains_on_text(flags, tmp_path):
    tiny.model("qwen3_5").save_pretrained(tmp_path / "bare")
    tiny.tokenizer().save_pretrained(tmp_path / "bare")
    assert run(flags(model=tmp_path / "bare"))["global_step"] == 2


def test_rewards_get_the_images(flags, seeing, monkeypatch):
    given = []
    monkeypatch.setitem(orms, "look", lambda completions, images: given.extend(images) or [0] * len(completions))
    run(own_flags(flags, seeing, reward_funcs="look", max_steps=3))
    assert None in given
    assert {Path(image["path"]).name for images in given for image in images or ()} >= {"1-0.png", "4-1.png"}


@pytest.mark.parametrize(
    ("family", "variables", "max_pixels", "tokens"),
    [
        ("qwen3_vl", {}, None, 16),
        ("qwen3_vl", {}, 256, 4),
        ("qwen3_vl", {"MAX_PIXELS": "4096"}, None, 64),
        ("qwen3_vl", {"IMAGE_MAX_TOKEN_NUM": "9"}, None, 9),
        ("qwen3_vl", {"IMAGE_MIN_TOKEN_NUM": "256", "MAX_PIXELS": "99999"}, None, 256),
        ("idefics3", {}, None, 20),
        ("idefics3", {"MAX_PIXELS": "256"}, None, 4),
    ],
)
def test_limits_on_size(family, variables, max_pixels, tokens, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (sample,) = samples_of([{"query": "?", "image": tiny.image(0, (96, 96))}])
    template = get_template(tiny.processor(family), max_pixels=max_pixels)
    assert template.encode_with_images(sample.to_template_dict(), True)[1].token_count == tokens


def test_every_way_to_give_an_image(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(file := tiny.image(0))
    text, picture = tiny.as_base64(file), Image.open(tmp_path / "a.png")
    monkeypatch.setenv("ROOT_IMAGE_DIR", str(tmp_path))
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/a.png"
    ways = [
        "a.png",
        f"file://{tmp_path}/a.png",
        tmp_path / "a.png",
        file,
        text,
        f"data:image/png;base64,{text}",
        {"bytes": file},
        picture,
        url,
    ]
    question = {"type": "text", "text": "?"}
    rows = [
        *({"query": "?", "Image": way} for way in ways),
        {"query": "<image>?", "images": '["a.png"]'},
        {"prompt": [{"role": "user", "content": [{"type": "image"}, question]}], "images": [picture]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}, question]}]},
    ]
    table = datasets.Dataset.from_list([{"query": "?", "image": picture}])
    table.to_parquet(tmp_path / "rows.parquet")
    samples = [*samples_of(rows), *samples_of(table), *samples_of(load_dataset(str(tmp_path / "rows.parquet"))[0])]
    template = get_template(tiny.processor("qwen3_vl"))
    encoded = [template.encode_with_images(sample.to_template_dict(), True) for sample in samples]
    server.shutdown()
    assert len(encoded) == len(rows) + 2
    for ids, pictures in encoded:
        assert ids == encoded[0][0]
        assert_same(pictures.read(pictures.files), encoded[0][1].read(encoded[0][1].files), tolerance=0)


@pytest.mark.parametrize(
    ("row", "more", "message"),
    [
        ({"query": "<image><image>", "images": ["a.png"]}, {}, "2 <image> tags, but 1 images"),
        ({"query": "?", "images": ["rows.jsonl"]}, {}, "line 1: an image is damaged"),
        ({"query": "<|image_pad|>"}, {}, "in its text, but no image"),
        ({"query": "?", "images": ["a.png"]}, {"max_length": 20}, "too long.*--max_pixels"),
        ({"query": "?", "images": ["a.png"]}, {"model": "model"}, "the model cannot see"),
        ({"query": "?", "images": ["a.png"]}, {"teacher_model": "model"}, "The teacher cannot see"),
        ({"query": "<image>?", "picture": "a.png"}, {}, "but no image. If that is in another column"),
        ({"query": "?"}, {"freeze_llm": True}, "nothing to train"),
    ],
)
def test_bad_input_is_refused_before_weights_load(flags, seeing, files, tmp_path, monkeypatch, row, more, message):
    monkeypatch.setattr("swift.pipelines.models.load_model", lambda *args, **options: pytest.fail("weights loaded"))
    (tmp_path / "a.png").write_bytes(tiny.image(0))
    more = {name: files.get(value, value) for name, value in more.items()}
    with pytest.raises(UserError, match=message):
        run(own_flags(flags, seeing, dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", [row]), **more))
