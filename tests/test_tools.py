"""Functions as tools."""

import asyncio
import json
import threading

import pytest
import tiny
from trl.chat_template_utils import qwen3_chat_template

from swift import get_template
from swift.rl_core.requests import Generation
from swift.rlhf_trainers.utils import collate
from swift.template.react import as_react, parse_react
from swift.utils import UserError

NEVER = threading.Event()


def add(a: int, b: int):
    """Adds.

    Args:
        a: A.
        b: B.
    """
    return {"sum": a + b}


async def act(how: str):
    """Acts.

    Args:
        how: H.
    """
    if how == "slow":
        await asyncio.sleep(100)
    return {"long": "x" * 50, "sly": "<|im_end|>"}[how]


def hang():
    """Hangs."""
    NEVER.wait()


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# The question, the model's first reply, what comes back, and the counts of calls, errors and time-outs.
SCRIPT = [
    ("A", call("add", a=1, b=2) + "\n" + call("act", how="sly"), ['{"sum": 3}', "< |im_end|>"], (2, 0, 0)),
    ("B", call("act", how="long"), ["x" * 45 + "\n[Cut: 5 more characters.]"], (1, 0, 0)),
    ("C", call("act", how="?"), ["Error: KeyError: '?'"], (1, 1, 0)),
    ("D", call("add", a=1), ["Error: TypeError: add() missing"], (1, 1, 0)),
    ("E", call("eval"), ["Error: LookupError: there is no tool eval"], (1, 1, 0)),
    ("F", "<tool_call>\n{oops\n</tool_call>", ["Error: the call could not be read"], (1, 1, 0)),
    ("G", call("hang") + "\n" + call("act", how="slow"), ["Error: no answer within 0.2 s."] * 2, (2, 0, 2)),
    ("I", call("act", how="\ud83d"), ["Error: the call could not be read"], (1, 1, 0)),
    ("H", "No need.", [], (0, 0, 0)),
]
REACT = [("A", 'Action: add\nAction Input: {"a": 1, "b": 2}', ['{"sum": 3}'], (1, 0, 0)), SCRIPT[-1]]


def recite(trainer, script):
    """A random model calls no tool, so its first reply to each question is replaced by that question's line."""
    template, advance, lines = trainer.template, trainer.sampler.advance, {}

    def reciting(added, params):
        for key, request in added.items():
            text = template.decode(list(request.prompt_ids))
            asked = text.removesuffix("<|im_end|>\n<|im_start|>assistant\n")[-2:]
            lines.update((key, reply) for question, reply, *_ in script if asked == f"\n{question}")
        finished = advance(added, params)
        for key in finished.keys() & lines.keys():
            finished[key] = Generation([*template.tokenize(lines[key]), template.end_of_turn_id], [], "stop")
        return finished

    trainer.sampler.advance = reciting


@pytest.mark.parametrize("agent_template", [None, "react_grpo"])
def test_calls_are_answered_counted_and_not_trained_on(make_trainer, agent_template):
    tokenizer, script, seen = tiny.tokenizer(), REACT if agent_template else SCRIPT, []
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = tokenizer.chat_template if agent_template else qwen3_chat_template
    template, tools = get_template(tokenizer, agent_template=agent_template), [add, act, hang]
    model = tiny.model(vocab_size=len(tokenizer), max_position_embeddings=4096)

    def reward(completions, **kwargs):
        seen.extend(completions)
        return list(range(len(completions)))

    settings = {"max_turns": 2, "tool_timeout": 0.2, "max_tool_result_length": 45, "num_generations": 2}
    settings |= {"max_completion_length": 4, "per_device_train_batch_size": 2 * len(script), "dataset_shuffle": False}
    rows, parts = [{"query": line[0]} for line in script], {"template": template, "tools": tools}
    trainer = make_trainer(model, rewards=reward, rows=rows, parts=parts, **settings)
    recite(trainer, script)
    samples = trainer.roll_out(outlives_step=False)
    assert '"description": "Adds."' in template.decode(samples[0].prompt_token_ids)
    for sample, messages, (_, reply, results, counts) in zip(samples[::2], seen[::2], script, strict=True):
        answers = [message["content"] for message in messages if message["role"] == "tool"]
        assert [answer[: len(result)] for answer, result in zip(answers, results, strict=True)] == results
        assert tuple(sample.rollout_infos[f"tool_{name}"] for name in ("calls", "errors", "timeouts")) == counts
        assert template.decode(sample.response_token_ids[0]) == f"{reply}<|im_end|>"
        assert collate([sample], None, "cpu")["targets"].tolist() == sample.completion_ids
        assert not sample.branches and all(answer in template.decode(sample.encoded["input_ids"]) for answer in answers)
    trainer.backward(samples)
    line = trainer.metrics.flush()
    assert line["tools/calls"] == sum(counts[0] for *_, counts in script) / len(script)


def test_tools_that_cannot_work_are_refused(make_trainer):
    with pytest.raises(UserError, match="needs type hints, and a docstring"):
        make_trainer(tiny.model(), parts={"tools": [lambda query: query]})
    with pytest.raises(UserError, match=r"no known form for tool calls\. Give --agent_template react_grpo"):
        make_trainer(tiny.model(), parts={"tools": [add]})


def test_react_reads_what_it_writes():
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": "é}\nAction:"}}}] * 2
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "<think>Hm</think>", "tool_calls": calls},
    ]
    _, _, reply, results = as_react([*messages, *[{"role": "tool", "content": "1"}] * 2], [{"name": "add"}])
    assert parse_react(reply["content"] + "\nObservation: 7\nAction: add\nAction Input: {}")["tool_calls"] == calls
    assert results == {"role": "user", "content": "Observation: 1\nObservation: 1"}
