import asyncio
import math
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import trl.rewards
from transformers import AutoModelForSequenceClassification

from swift import GRPOConfig, RLHFArguments, get_template, rlhf_main
from swift.infer_engine import InferRequest, RequestConfig, TransformersEngine
from swift.parallel.world import World
from swift.rewards import ORM, AsyncORM, deadlines, math_check, orms, rm_plugins
from swift.rewards.callers import CallContext, ModelReward
from swift.rewards.rm_plugin import DefaultRMPlugin, GenRMPlugin
from swift.rewards.scoring import build_rewards, score
from swift.rl_core.data import ROLLOUT_FIELDS, GRPOSample
from swift.rlhf_trainers.reward_board import RewardBoard
from swift.trainers.metrics import Metrics
from swift.utils import UserError, to_device

MESSAGES = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


def samples(*extras):
    common = {"messages": MESSAGES, "response_token_ids": [5, 2]}
    return [GRPOSample.from_row(common | {"row_origin": f"line {n}"} | extra) for n, extra in enumerate(extras, 1)]


def scores(functions, given, config=None, seconds=60):
    rewards = build_rewards(functions, [], config, [sample.to_reward_row() for sample in given])
    return score(rewards, given, CallContext("state"), seconds).T.tolist()


def config(**flags):
    return GRPOConfig(per_device_train_batch_size=8, **flags)


@pytest.mark.parametrize(
    ("completion", "solution", "score"),
    [
        (r"So it is $\boxed{\frac{1}{2}}$.", "0.5", 1),
        ("<think>7</think><answer>72</answer>", "<answer> 72 </answer>", 1),
        ("<answer>72</answer>", 72, 1),
        ("<answer>71</answer>", "72", 0),
        ("I tried 72 and gave up", "72", 0),
        (r"\boxed{2\sqrt{3}}", r"2\sqrt{3}", 1),
        (r"\boxed{2}", r"2\sqrt{3}", 0),
        (r"\boxed{5}", r"First $2^2=4$, so we get $\boxed{5}$.", 1),
        ("<answer>9.8 m/s^2</answer>", "9.8", 1),
        (r"<answer>\frac{1}{2}.</answer>", "0.5", 1),
        (r"<answer>\approx 3.14</answer>", "3.14", 1),
        (r"<answer>\frac{3}{4} cups</answer>", r"\frac{3}{4}", 1),
        (r"<answer>2\sqrt{3}</answer>", "2", 0),
        ("<answer>2 x^2</answer>", "2x^2", 1),
        (r"\boxed{0.00001}", 1e-5, 1),
        ("<answer></answer>", "no idea", 0),
        ("<answer>1</answer>", None, None),
    ],
)
def test_accuracy(completion, solution, score):
    assert orms["accuracy"]()([completion], solution=[solution]) == [score]


def test_format():
    good = "<think>a\nb</think>\n<answer>c</answer>"
    assert orms["format"]()([good, good + " more", "<answer>c</answer>"]) == [1, 0, 0]


def test_a_class_gets_text_columns_and_the_config():
    class Spy(ORM):
        def __call__(self, texts, level, trainer_state, **kwargs):
            assert (texts, level, trainer_state, self.args) == (["a", "a"], [3, None], "state", "config")
            assert kwargs["is_truncated"] == [False, False]
            return [True, None]

    ((first, second),) = scores([Spy], samples({"level": 3}, {}), "config")
    assert first == 1 and math.isnan(second)


@pytest.mark.parametrize(("extra", "expected"), [({}, [MESSAGES[:1], MESSAGES[1:]]), ({"prompt": "q"}, ["q", "a"])])
def test_a_function_gets_what_trl_would_give_it(extra, expected):
    def spy(prompts, completions, completion_ids):
        return [[prompts[0], completions[0], completion_ids[0]] == [*expected, [5, 2]]]

    assert scores([spy], samples(extra)) == [[1]]


@pytest.mark.parametrize(
    ("returned", "message"),
    [([1, 2], "2 scores for 1"), (1.0, "list of numbers"), (["x"], "list of numbers"), ([math.inf], "infinite")],
)
def test_a_wrong_result_names_the_reward(returned, message):
    def mine(completions):
        return returned

    with pytest.raises(UserError, match=f"The reward mine .*{message}.*line 1"):
        scores([mine], samples({}))


def misbehaving(kind, is_async):
    """A reward that fails on the rows whose `bad` column is set."""

    def plain(bad):
        while kind == "hangs" and any(bad):
            try:
                time.sleep(0.01)
            except Exception:
                return [0] * len(bad)
        return [1 / (kind != "raises" or not one) for one in bad if kind != "drops" or not one]

    async def waiting(bad):
        if kind == "waits" and any(bad):
            await asyncio.Event().wait()
        return plain(bad)

    return waiting if is_async else plain


@pytest.mark.parametrize(
    ("kind", "is_async", "error", "message"),
    [
        *[("raises", is_async, ZeroDivisionError, "Raised by the reward") for is_async in (False, True)],
        *[("drops", is_async, UserError, "2 scores for 3") for is_async in (False, True)],
        *[("hangs", is_async, UserError, "took over 0.2 s") for is_async in (False, True)],
        ("waits", True, UserError, "took over 0.2 s"),
    ],
)
def test_a_failing_reward_is_named_with_the_row(kind, is_async, error, message):
    with pytest.raises(error, match=f"{message}.*first fails on line 2, with 'a'") as caught:
        scores(["format", misbehaving(kind, is_async)], samples({}, {"bad": True}, {}), seconds=0.2)
    assert caught.match("reward waiting" if is_async else "reward plain")


def test_a_reward_cannot_end_the_process():
    with pytest.raises(UserError, match=r"called sys\.exit.*line 1"):
        scores([lambda completions: sys.exit()], samples({}))


def test_a_column_of_other_rows_is_given_as_none():
    rewards = build_rewards([lambda **columns: columns["hint"]], [], None, [{"messages": MESSAGES, "hint": 1}])
    assert np.isnan(score(rewards, samples({}), CallContext(None), 60)).all()


def test_the_command_ends_though_a_rewards_threads_hang(flags, tmp_path):
    (tmp_path / "stuck.py").write_text("""
import threading
from concurrent.futures import ThreadPoolExecutor
from swift.rewards import orms
orms["stuck"] = lambda completions: ThreadPoolExecutor().submit(threading.Event().wait).result()
""")
    given = flags(external_plugins=tmp_path / "stuck.py", reward_funcs="stuck", reward_timeout=0.2)
    command = [sys.executable, "-m", "swift.cli.rlhf", *(f"--{name}={value}" for name, value in given.items())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 2 and "took over 0.2 s" in result.stderr


def test_a_reward_can_set_an_alarm_of_its_own():
    def with_alarm(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread may
        return [threading.current_thread() is threading.main_thread()]

    assert scores([with_alarm], samples({})) == [[1]]


def test_async_rewards_run_together_in_one_lasting_loop():
    barrier, loops = asyncio.Barrier(2), set()

    class Meets(AsyncORM):
        async def __call__(self, completions, **kwargs):
            loops.add(asyncio.get_running_loop())
            await barrier.wait()  # neither gets past this unless the other is running
            return [len(text) for text in completions]

    async def as_in_a_notebook():
        return scores([Meets, Meets], samples({}), seconds=5)

    assert scores([Meets, "format", Meets], samples({}), seconds=5) == [[1], [0], [1]]
    assert asyncio.run(as_in_a_notebook()) == [[1], [1]]
    assert len(loops) == 1


def test_trls_own_rewards():
    reply = {"role": "assistant", "content": r"<think>Hm</think> \boxed{\frac{1}{3}}"}
    given = samples({"messages": [MESSAGES[0], reply], "prompt": "q", "solution": r"$\frac{1}{3}$"})
    functions = [
        trl.rewards.accuracy_reward,
        trl.rewards.think_format_reward,
        partial(trl.rewards.reasoning_accuracy_reward, reasoning_delimiters=["</think>"]),
        trl.rewards.get_soft_overlong_punishment(3, 2),
    ]
    assert scores(functions, given) == [[1], [1], [1], [-0.5]]


def test_the_time_limit_on_math_verify_holds_in_any_thread(monkeypatch, log):
    monkeypatch.setattr(math_check, "SECONDS_PER_ANSWER", 1.0)
    check = partial(orms["accuracy"](), [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{2}"], solution=["2", "2"])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(check).result(timeout=120) == [0, 1]
    assert "1 of 2 answers took math-verify over 1 s" in log.text


def test_the_length_rewards_by_hand():
    right, wrong = r"\boxed{1}", r"\boxed{2}"
    ids = [[], [0] * 4, [[0] * 3, [0] * 3], [0] * 12]  # the third has two turns
    cosine = orms["cosine"](config(max_completion_length=12))
    assert cosine([right] * 4, ["1"] * 4, ids) == pytest.approx([1, 0.875, 0.75, 0.5])
    assert cosine([wrong] * 4, ["1", "1", None, "1"], ids) == pytest.approx([-0.5, -0.375, None, 0])
    soft = orms["soft_overlong"](config(max_completion_length=12, soft_cache_length=8))
    assert soft([""] * 4, ids) == [0, 0, -0.25, -1]


def test_repetition_by_hand():
    reward = orms["repetition"](config(repetition_n_grams=2, repetition_max_penalty=-2))
    assert reward(["a b A b a", "a b c", "a", ""]) == [-1, 0, 0, 0]


def test_the_tool_rewards():
    call = 'Action: add\nAction Input: {"a": 1, "b": 2}'
    assert orms["react_format"]()([f"<think>x\n</think>\n{call}", call, "<think></think>Action: add"]) == [1, 0, 0]
    texts = [
        'Action: no\nAction: add\nAction Input: {"b":2,"a":1}\nObservation:',
        call.replace("2", "3"),
        call[:-1],
        "",
    ]
    assert orms["toolbench"]()([*texts, call], [call] * 4 + [None]) == [1, 0, 0, 0, None]


def test_rewards_of_one_name_are_told_apart():
    built = build_rewards(["format", "accuracy", "format"], [], None)
    assert [reward.name for reward in built] == ["Format_0", "MathAccuracy", "Format_2"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards") / "scorer"
    AutoModelForSequenceClassification.from_pretrained(tiny.save(folder), num_labels=1).save_pretrained(folder)
    return str(folder)


def test_a_classifier_scores_each_dialogue_as_it_would_alone(classifier):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(classifier), tiny.tokenizer()
    given = samples(*tiny.rows(5))
    alone = [tokenizer.apply_chat_template(sample.messages, return_tensors="pt") for sample in given]
    expected = [model(**inputs).logits.item() for inputs in alone]
    reward = ModelReward(model, "default", None)
    reward.load(tiny.DEVICE)
    tiny.assert_same(score([reward], given, CallContext(None), 60)[:, 0].tolist(), expected)


def test_reward_models_and_their_plugins_train(flags, files, classifier, monkeypatch):
    class Doubled(DefaultRMPlugin):
        def __call__(self, inputs):
            batch = to_device(
                self.template.data_collator([self.template.encode(row) for row in inputs]), self.model.device
            )
            batch.pop("labels")
            with torch.inference_mode():
                return 2 * self.model(**batch).logits[:, 0]

    monkeypatch.setitem(rm_plugins, "doubled", Doubled)
    given = flags(
        reward_model=[classifier, classifier, files["model"]], reward_model_plugin=["default", "doubled", "genrm"]
    )
    line = rlhf_main(RLHFArguments(**given, reward_weights=[0, 1, 1, 1]))["log_history"][0]
    assert line["rewards/scorer_2/mean"] == pytest.approx(2 * line["rewards/scorer_1/mean"], abs=1e-4)
    assert line["reward"] == pytest.approx(3 * line["rewards/scorer_1/mean"], abs=1e-4)
    assert line["grad_norm"] > 0
    assert line["rewards/student/unscored"] == 1  # a random judge writes no verdict


def test_a_judge_that_was_taught_a_verdict_gives_it(template):
    judge = GenRMPlugin(tiny.model().train(), template)
    judge.system, (sample,) = "Grade", samples({})
    asked = {
        "messages": [
            *judge.prepare_rm_inputs([sample.to_reward_row()])[0]["messages"],
            {"role": "assistant", "content": "Reward: 0.7"},
        ]
    }
    ids = torch.tensor([template.encode(asked)["input_ids"]], device=tiny.DEVICE)
    optimizer = torch.optim.Adam(judge.model.parameters(), 0.01)
    for _ in range(100):
        judge.model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert judge([sample.to_reward_row()]) == [0.7]


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        ("Fine.\n**Reward:** 0.85", 0.85),
        ('It wrote "Reward: 1". Reward: 0.', 0),
        ("Reward: 8", 8),
        ("Reward: 1e-2", 0.01),
        ("Reward: 1/10", None),
        ("Good", None),
    ],
)
def test_verdicts(verdict, expected):
    assert GenRMPlugin.extract_reward(verdict) == expected


def test_chat_requests_get_the_models_own_greedy_answer():
    model, template = tiny.model(), get_template(tiny.tokenizer())
    prompt = torch.tensor([template.encode_prompt({"messages": MESSAGES})], device=tiny.DEVICE)
    expected = model.generate(prompt, max_new_tokens=9, do_sample=False)[0, prompt.shape[1] :].tolist()
    engine, requests = (
        TransformersEngine(model, template=template),
        [InferRequest(MESSAGES[:1]), {"messages": MESSAGES}],
    )
    responses = engine.infer(requests, RequestConfig(max_tokens=9, temperature=0), use_tqdm=False)
    assert [response.choices[0].token_ids for response in responses] == [expected] * 2
    (response,) = engine.infer(requests[:1], RequestConfig(max_tokens=9, n=3, seed=1))
    assert len({tuple(choice.token_ids) for choice in response.choices}) == 3


def test_a_reward_that_never_scores_is_named_and_then_stops_the_run(make_trainer, log):
    def picky(completions):
        return [None] * len(completions)

    with pytest.raises(
        UserError, match=r"Nothing has been scored: picky returned only None in 20 rollouts.*train_dataset\["
    ):
        make_trainer(tiny.model(), rewards=picky, beta=0, max_steps=30, max_completion_length=1).train()
    assert "picky returned only None in 5 rollouts" in log.text


def test_what_a_trl_reward_logs_is_kept(make_trainer):
    def chatty(completions, log_metric, log_extra):
        log_metric("mine", 3)
        log_extra("place", list(range(len(completions))))
        return np.arange(len(completions))

    trainer = make_trainer(tiny.model(), rewards=chatty, log_completions=True)
    assert trainer.train()["log_history"][0]["mine"] == 3
    assert tiny.read_jsonl(trainer.run_folder / "completions.jsonl")[0]["place"] == list(range(8))


def test_a_dataset_column_does_not_replace_a_rollout_field():
    sample = GRPOSample.from_columns({"messages": MESSAGES, "level": 3} | dict.fromkeys(ROLLOUT_FIELDS, "dataset"))
    sample.finish_reason, sample.response_token_ids, sample.prompt_id, sample.request_id = "length", [5], "p", "r"
    received = {}

    def record_arguments(**kwargs):
        received.update(kwargs)
        return [0]

    scores([record_arguments], [sample])
    assert [received[name] for name in (*ROLLOUT_FIELDS, "level")] == [
        ["p"],
        ["r"],
        ["length"],
        [True],
        [{}],
        [[5]],
        [3],
    ]


@pytest.mark.parametrize(
    ("functions", "options", "expected"),
    [
        (["accuracy", "soft_overlong", "repetition"], {}, {"mixed"}),
        (["cosine"], {}, {"mixed"}),
        (["soft_overlong"], {}, {"wrong", "mixed", "correct"}),
        (["accuracy", "soft_overlong"], {"reward_weights": [0, 1]}, {"wrong", "mixed", "correct"}),
        (["accuracy", "soft_overlong"], {"dynamic_sample_rewards": ["soft_overlong"]}, {"wrong", "mixed", "correct"}),
        (["accuracy", "soft_overlong"], {"dynamic_sample_rewards": ["MathAccuracy"]}, {"mixed"}),
    ],
)
def test_dynamic_sampling_compares_the_rewards_that_judge_the_answer(functions, options, expected):
    args = config(dynamic_sample=True, max_completion_length=12, soft_cache_length=8, **options)
    rollout = [
        GRPOSample(
            [{"role": "assistant", "content": "a " * length + rf"\boxed{{{answer}}}"}],
            extra={"solution": "1"},
            prompt_id=group,
            response_token_ids=[5] * length,
        )
        for group, answers in {"wrong": (2, 3), "mixed": (1, 2), "correct": (1, 1)}.items()
        for answer, length in zip(answers, (5, 9), strict=True)
    ]
    board = RewardBoard(build_rewards(functions, [], args), args, World(), is_only_signal=True)
    board.score(rollout, None, Metrics(tiny.DEVICE, World()))
    assert {sample.prompt_id for sample in board.varied(rollout)} == expected


def test_dynamic_sampling_refuses_an_unknown_reward(make_trainer):
    with pytest.raises(UserError, match="--dynamic_sample_rewards acuracy is not among this run's rewards: accuracy"):
        make_trainer(tiny.model(), rewards="accuracy", dynamic_sample=True, dynamic_sample_rewards="acuracy")


def test_the_timeout_stops_a_reward_that_holds_the_gil():
    def match_pattern(text):
        return [bool(re.match(r"(a+)+$", one)) for one in text]

    start = time.monotonic()
    with pytest.raises(UserError, match=r"match_pattern took over 0\.1 s.*line 2"):
        scores([match_pattern], samples({"text": "a"}, {"text": "a" * 30 + "b"}), seconds=0.1)
    assert time.monotonic() - start < 20  # the match takes over a minute


def test_the_timeout_ends_a_process_that_never_checks_for_signals():
    program = f"""
import runpy
time_limit = runpy.run_path({deadlines.__file__!r})["time_limit"]  # without importing torch
time_limit.__wrapped__.__globals__["EXIT_GRACE_SECONDS"] = 0.2
with time_limit(0.1):
    sum(range(10**15))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=30)
    assert result.returncode == 1 and "Timeout" in result.stderr and "line 6" in result.stderr
