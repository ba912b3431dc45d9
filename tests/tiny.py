"""Tiny random models and data, built on the spot."""

import base64
import io
import json
from copy import deepcopy

import families
import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from swift import get_template
from swift.callbacks import TrainerCallback
from swift.model.device import find_device
from swift.model.origin import model_class
from swift.rl_core.data import GRPOSample

DEVICE = find_device()
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
UNEVEN = {"eos_token_id": list(range(0, VOCAB_SIZE, 9))}  # model settings under which lengths differ


def tokenizer(chat=True, reverse=False, **named_tokens):
    """One token a byte. As in a base model, its EOS is not the template's end of turn."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([*SPECIAL_TOKENS, *named_tokens.values()])
    ends = dict.fromkeys(("eos_token", "pad_token"), "<|endoftext|>")
    result = PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named_tokens, **ends)
    return get_template(result, template_type="chatml").tokenizer if chat else result


def model(family="llama", seed=0, lora=False, tower=None, **overrides):
    """Any family that transformers has. `overrides` go to its language model's config, `tower` to its tower's."""
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,  # large enough for attention to matter
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
    } | families.TEXT.get(family, {})
    if family in families.VISION:
        text = settings | {"vocab_size": len(processor(family).tokenizer)} | overrides
        settings, overrides = (
            families.vision_settings(family, processor(family).tokenizer, tower or {}),
            {"text_config": text},
        )
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **deepcopy(settings | overrides))
    result = model_class(config).from_config(config)
    for name, weight in result.named_parameters():
        if "projection_weight" in name:  # Gemma's starts at zero, which would hide the image
            torch.nn.init.normal_(weight, std=0.2)
    return (with_lora(result) if lora else result).to(DEVICE).eval()


def processor(family):
    return families.processor(family, tokenizer(chat=False, **families.VISION[family].tokens))


def write_pictured(path, text_rows=0):
    pictured = [row | {"images": list(map(as_base64, row["images"]))} for row in pictured_rows()]
    return write_jsonl(path, pictured + rows(text_rows))


def lora_config(**options):
    """Not zero at the start, so that it changes the model and both of its matrices get a gradient."""
    return LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)


def with_lora(base, **options):
    return get_peft_model(base, lora_config(**options))


def save(folder, **options):
    model(**options).save_pretrained(folder)
    (processor(family) if (family := options.get("family")) in families.VISION else tokenizer()).save_pretrained(folder)
    return str(folder)


def rows(count=12):
    return [
        {
            "messages": [
                {"role": "user", "content": f"What is {n} times {'two ' * (n % 4)}?"},
                {"role": "assistant", "content": "It is " * (n % 3) + str(2 * n)},
            ],
            "solution": str(2 * n),
        }
        for n in range(count)
    ]


def image(seed, size=(32, 32)):
    """A PNG of noise."""
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def as_base64(file):
    return base64.b64encode(file).decode()


def pictured_rows():
    """No image, equal texts over different images, one image under different texts, and two that part in between."""
    first, second, wide = image(0), image(1), image(2, (64, 16))
    asked = [
        ("What is it?", []),
        ("<image>What is it?", [first]),
        ("<image>What is it?", [second]),
        ("<image>And now?", [first]),
        ("Is <image> like <image>?", [wide, second]),
        ("Is <image> unlike <image>?", [wide, second]),
    ]
    return [
        {"query": text, "images": images, "response": "Noise " * (1 + n // 3)} for n, (text, images) in enumerate(asked)
    ]


def pairs():
    return [row | {"rejected_response": "It " + "no " * (n % 5)} for n, row in enumerate(rows())]


def hinted_rows():
    """Two rows in three have a prompt for the teacher."""
    return [
        row | ({"teacher_prompt": f"Say {row['solution']}, please."} if n % 3 else {}) for n, row in enumerate(rows())
    ]


def save_mxfp4(directory, **options):
    """A gpt-oss checkpoint whose experts are random MXFP4 blocks."""
    save(directory, family="gpt_oss", **options)
    weights = load_file(directory / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    save_file({name: weight.clone() for name, weight in weights.items()}, directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def random_ids(count, generator):
    return torch.randint(len(SPECIAL_TOKENS), VOCAB_SIZE, (count,), generator=generator).tolist()


def uneven_samples():
    """Three prompts behind one system text, with replies long and short, alike at the start, and identical."""
    generator = torch.Generator().manual_seed(0)
    system, samples = random_ids(5, generator), []
    for group, (prompt_length, reply_lengths) in enumerate([(7, [1, 9, 140]), (150, [4, 30]), (1, [6, 12])]):
        prompt = system + random_ids(prompt_length, generator)
        replies = [random_ids(length, generator) for length in reply_lengths]
        for reply in [*replies, replies[1][:3] + random_ids(4, generator), replies[1]]:
            samples.append(GRPOSample([], prompt_id=str(group), prompt_token_ids=prompt, response_token_ids=reply))
    return samples


class Gradients(TrainerCallback):
    """Keeps the last step's gradients."""

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.found = {name: w.grad.clone() for name, w in model.named_parameters() if w.grad is not None}


def gradients(module):
    """Takes the gradients off a model."""
    found = {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}
    module.zero_grad()
    return found


def assert_same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def assert_same_gradients(actual, expected, share=1e-4):
    """Within that share of the largest entry, so that small gradients cannot pass by being small."""
    largest = max(float(gradient.abs().max()) for gradient in expected.values())
    assert largest > 0
    torch.testing.assert_close(actual, expected, atol=share * min(1, largest), rtol=0)


def dense_logps(model, prompt, response, temperature=0.9):
    """The stock model's log-probs over the vocabulary, at each token of the response."""
    logits = model(torch.tensor([prompt + response], device=DEVICE)).logits[0, len(prompt) - 1 : -1, :VOCAB_SIZE]
    return (logits / temperature).log_softmax(-1)


def chosen(logps, response):
    return logps[range(len(response)), response]
