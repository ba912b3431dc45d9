"""The trained tokens are the row's, under every chat template that TRL ships."""

import json
import random
import re
from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest
import tiny
import trl

from swift import SftConfig, SftTrainer, get_template
from swift.dataset.row_sets import as_rows
from swift.infer_engine.protocol import Generation, SamplingParams
from swift.rl_core.data import GRPOSample
from swift.rlhf_trainers.utils import encode_response
from swift.rollout.pairs import PairEncoder
from swift.rollout.prompts import PromptEncoder
from swift.rollout.single_turn import SingleTurnRollout
from swift.utils.errors import UserError

TEMPLATE_DIRECTORY = Path(trl.__file__).parent / "chat_templates"
TEMPLATE_NAMES = sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja"))
# These read a message's content only as a processor's list of parts.
PARTS_ONLY = re.compile("idefics|llava|smolvlm(_training)?$")
END_TOKENS = [
    *("<|eot_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|end|>", "<|eot|>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<|END_OF_TURN_TOKEN|>", "</assistant>", "<end_of_utterance>"),
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Weather.", "parameters": PARAMETERS}}]
THOUGHT = "<think>\nAdd them.\n</think>\n\n"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def build_call(city):
    return {"id": "abc123xyz", "function": {"name": "forecast", "arguments": json.dumps({"city": city})}}


@cache
def build_tokenizer():
    tokenizer = tiny.tokenizer(chat=False)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(END_TOKENS, special_tokens=True)
    return tokenizer


def load_template(name, **options):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text()
    return get_template(tokenizer, **options)


def encode_row(template, record, with_reply=True, strategy="delete"):
    (row,) = as_rows([deepcopy(record)], "rows")
    (sample,) = PromptEncoder(template, GRPOSample, strategy, 8, is_checking=True).group(row, "", 1, with_reply)
    return sample


def decode_row(template, record, **options):
    sample = encode_row(template, record, **options)
    return template.decode(sample.prompt_token_ids), template.decode(sample.response_token_ids)


def decode_trained(template, sample):
    encode_response(sample, template, "default")
    return "".join(template.decode(one.input_ids[one.trained_positions].tolist()) for one in sample.sequences)


def generate_reply(rng):
    """An assistant message, and the strings that its trained tokens must have."""
    answer, reasoning, *cities = (f"{kind}{rng.randrange(10**6)}" for kind in ("Answer", "Reason", "Oslo", "Bern"))
    cities = cities[: rng.choice([0, 0, 1, 2])]
    answer = rng.choice(["", f"{answer} forecast {cities[0]}"]) if cities else rng.choice([answer, f'{answer}\n"é"'])
    key = rng.choice([None, None, "inline", "inline", "reasoning_content", "thinking", "reasoning"])
    message = assistant(f"<think>\n{reasoning}\n</think>\n\n{answer}" if key == "inline" else answer or None)
    message |= {key: reasoning} if key not in (None, "inline") else {}
    message |= {"tool_calls": list(map(build_call, cities))} if cities else {}
    return message, [answer, *cities, *cities[:1] * bool(answer), *[reasoning] * bool(key)]


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_a_reply_is_trained_whole_or_its_row_is_refused(name):
    rng = random.Random(name)
    for _ in range(4):
        template = load_template(name, enable_thinking=rng.choice([None, None, True, False]))
        messages, expected = [{"role": "system", "content": "Be brief."}] * rng.randrange(2), []
        reply_count = rng.choice([1, 1, 2])
        for _ in range(reply_count):
            follows_call = messages and "tool_calls" in messages[-1]
            result = {"role": "tool", "name": "forecast", "tool_call_id": "abc123xyz", "content": "Rain"}
            reply, parts = generate_reply(rng)
            messages, expected = [*messages, result if follows_call else user("Well?"), reply], expected + parts
        try:
            sample = encode_row(template, {"messages": messages, "tools": TOOLS})
        except UserError as error:
            assert re.match(r"rows\[0\]: (the chat template|a reply has a think block)", str(error))
            continue
        trained = decode_trained(template, sample)
        assert all(trained.count(part) >= expected.count(part) for part in filter(None, expected)), trained
        generation_prompt = re.split(r"Well|Rain|<turn\|>", template.decode(sample.prompt_token_ids))[-1]
        last_turn = generation_prompt + template.decode(sample.response_token_ids)
        assert last_turn.count("<think>") <= last_turn.count("</think>") <= 1
        end_ids = template.stop_ids | set(template.tokenize("<|call|><|tool_response>"))
        assert [token for token in sample.response_token_ids if token in end_ids] == sample.response_token_ids[-1:]
    if not PARTS_ONLY.match(name):  # refusing every row would satisfy the rule too
        template = load_template(name)
        for content in ("Four", THOUGHT + "Four"):
            _, response = decode_row(template, {"query": "2 + 2?", "response": content})
            assert "Four" in response and ("Add them." in response) == (content != "Four")


CALL = assistant("", tool_calls=[build_call("Oslo")])


@pytest.mark.parametrize(
    ("name", "reply", "prompt_end", "pattern"),
    [
        ("qwen3_5_nothink", assistant(THOUGHT + "4"), "assistant\n<think>\n", r"Add them.\n</think>\n\n4<\|im_end\|>"),
        ("deepseekv3_v2", assistant(THOUGHT + "4"), "\uff5c>", THOUGHT + "4<.end.of.sentence.>"),
        ("deepseekv3", CALL, "<think>\n", r'</think>.*forecast\n```json\n{"city": "Oslo"}.*sentence.>'),
        ("nemotron_3_nano", CALL, "<think>\n", r"</think>\n<tool_call>.*Oslo.*</tool_call>\n<\|im_end\|>"),
        ("gptoss", CALL, "assistant", r' to=functions.forecast.*"Oslo"}<\|call\|>'),
        ("gemma4", CALL, "model\n", r"<\|tool_call>.*Oslo.*<tool_call\|><\|tool_response>"),
    ],
)
def test_replies_that_a_template_rewrites(name, reply, prompt_end, pattern):
    prompt, response = decode_row(load_template(name), {"messages": [user("Well?"), reply], "tools": TOOLS})
    assert prompt.endswith(prompt_end) and re.fullmatch(pattern, response, re.DOTALL), response


@pytest.mark.parametrize(
    ("name", "replies", "cause"),
    [
        ("gemma3", [CALL], "call of forecast"),
        ("deepseek_r1_distill", [CALL], "call of forecast"),
        ("phi3_5", [CALL, user("And?"), assistant("Rain")], "call of forecast"),
        ("llama3_1", [CALL | {"content": "One moment."}], "content beside tool calls"),
        ("qwen2_5", [assistant("4", reasoning_content="Add them.")], "reasoning"),
        ("qwen3_5_nothink", [assistant("<think>Add")], "think block"),
    ],
)
def test_a_refusal_names_the_row_and_the_cause(name, replies, cause):
    with pytest.raises(UserError, match=rf"rows\[0\]: .*{cause}"):
        encode_row(load_template(name), {"messages": [user("Well?"), *replies]})


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "gemma3", "gptoss", "deepseekv3", "mistral"])
def test_a_rendered_prompt_is_not_wrapped_again(name):
    template = load_template(name)
    expected = decode_row(template, {"prompt": "2 + 2?", "completion": "4"})
    assert decode_row(template, {"prompt": expected[0], "completion": "4"}) == expected
    assert decode_row(template, {"prompt": expected[0].removeprefix("<s>")}, with_reply=False)[0] == expected[0]
    later_turn = [assistant("4"), user("Sure?")]
    actual, plain = (
        template.render_prompt({"messages": [user(text), *later_turn]}) for text in (expected[0], "2 + 2?")
    )
    assert actual == plain
    with pytest.raises(UserError, match=r"already rendered.*--system"):
        encode_row(load_template(name, default_system="Be brief."), {"prompt": expected[0]}, with_reply=False)


def test_a_rendered_completion_ends_once_and_a_quoted_token_is_no_rendering(template):
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    for text in (prompt, prompt.removesuffix("<|im_start|>assistant\n")):
        assert decode_row(template, {"prompt": text, "completion": "Ho<|im_end|>\n"}) == (prompt, "Ho<|im_end|>")
    assert decode_row(template, {"prompt": f"Explain {prompt}"}, with_reply=False)[0].startswith("<|im_start|>user\nEx")


@pytest.mark.parametrize("has_template", [True, False])
def test_without_the_chat_template_a_prompt_is_its_text(has_template):
    template = get_template(tiny.tokenizer(chat=has_template), use_chat_template=False)
    assert decode_row(template, {"prompt": "2 + 2 =", "completion": " 4"}) == ("2 + 2 =", " 4<|endoftext|>")
    with pytest.raises(UserError, match="takes one user message"):
        encode_row(template, {"prompt": "2 + 2 =", "system": "Be brief."}, with_reply=False)
    with pytest.raises(UserError, match="--system needs the chat template"):
        get_template(tiny.tokenizer(), "Be brief.", use_chat_template=False)


@pytest.mark.parametrize(
    ("name", "prefill", "prompt_end"),
    [
        ("qwen2_5", "It is", "assistant\nIt is"),
        ("gptoss", "It is", "final<|message|>It is"),
        ("qwen3_5_think", "<think>\nSo", "assistant\n<think>\nSo"),
    ],
)
def test_a_prefill_is_continued_and_carries_no_loss(name, prefill, prompt_end):
    template, rest = load_template(name), " 4.\n</think>\n\n4" if "<think>" in prefill else " 4"
    record = {"prompt": [user("2 + 2?"), assistant(prefill)]}
    prompt, response = decode_row(template, record | {"completion": [assistant(rest)]})
    assert prompt.endswith(prompt_end) and response == rest + template.decode([template.end_of_turn_id])
    sample = encode_row(template, record, with_reply=False)
    assert template.decode(sample.prompt_token_ids) == prompt
    generation = Generation(template.tokenize(rest), finish_reason="length")
    SingleTurnRollout(lambda *_: [generation], template, SamplingParams(), 8, None).complete([sample], [0])
    assert sample.messages == [user("2 + 2?"), assistant(prefill + rest)]


@pytest.mark.parametrize(
    ("excess", "kept"),
    [
        (3, [user("st é"), assistant("One"), user("Second question")]),
        (8, [user("Second question")]),
        (39, [user("question")]),  # the first exchange has 32 tokens
    ],
)
def test_left_truncation_cuts_the_oldest_user_content(excess, kept):
    system, reply = {"role": "system", "content": "Be brief."}, assistant("Two")
    record = {"messages": [system, user("First é"), assistant("One"), user("Second question"), reply]}
    whole = get_template(tiny.tokenizer())
    template = get_template(whole.tokenizer, max_length=len(whole.encode_prompt(record)) + len("Two") + 1 - excess)
    sample = encode_row(template, record, strategy="left")
    assert sample.prompt_token_ids == whole.encode_prompt({"messages": [system, *kept]})
    assert decode_trained(template, sample) == "One<|im_end|>" * (len(kept) > 1) + "Two<|im_end|>"


def test_left_truncation_keeps_the_markup_of_a_rendered_prompt_and_of_a_reward_models_input():
    whole = get_template(tiny.tokenizer(), "Be brief.")
    expected = whole.encode_prompt({"messages": [user("end?")]})
    rendered = whole.render_prompt({"messages": [user("Where does it end?")]})
    template = get_template(whole.tokenizer, "Be brief.", len(expected))
    assert encode_row(template, {"prompt": rendered}, False, "left").prompt_token_ids == expected
    text = template.decode(template.encode({"messages": [user("Where does it end?"), assistant("A")]})["input_ids"])
    assert text.startswith("<|im_start|>system\nBe brief.") and text.endswith("A<|im_end|>\n")


@pytest.mark.parametrize(
    "rejected",
    [
        [user("3 + 3?"), assistant("5")],
        [{"role": "system", "content": "Lie."}, user("2 + 2?"), assistant("5")],
        [user("2 + 2?"), assistant("4"), user("3 + 3?"), assistant("5")],
    ],
)
def test_a_pair_must_answer_one_prompt(template, rejected):
    rows = as_rows([{"chosen": [user("2 + 2?"), assistant("4")], "rejected": rejected}], "rows")
    with pytest.raises(UserError, match=r"rows\[0\] has .* Both must answer the same prompt"):
        PairEncoder(template, GRPOSample, "delete", 0).check(rows, "training", with_reply=True)


@pytest.mark.parametrize("strategy", ["delete", "left"])
def test_no_more_than_a_tenth_of_the_rows_may_be_skipped(strategy, tmp_path):
    def build_trainer(overlong_count):
        rows = [{"query": "q", "response": "r" * (100 if index < overlong_count else 1)} for index in range(20)]
        template = get_template(tiny.tokenizer(), max_length=50, truncation_strategy=strategy)
        args = SftConfig(output_dir=str(tmp_path), dry_run=True)
        return SftTrainer(tiny.model(), args=args, train_dataset=rows, template=template)

    assert "18 usable, 2 overlong" in build_trainer(2).train()["dry_run"]
    with pytest.raises(UserError, match=r"3 of 20 checked training rows, such as train_dataset\[0\], are too long"):
        build_trainer(3)
