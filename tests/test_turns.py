"""Trajectories of several turns: exact tokens, schedulers, environments, and no waiting in lockstep."""

import asyncio
import random
import re
import signal
from contextlib import nullcontext
from dataclasses import replace
from itertools import starmap
from pathlib import Path

import pytest
import serving
import tiny
import torch
import turns
from safetensors.torch import load_file
from tiny import VOCAB_SIZE, assert_same, assert_same_gradients
from tokenizers import normalizers
from trl import chat_template_utils

from swift import RLHFArguments, RolloutArguments, get_template, rlhf_main
from swift.infer_engine import GenerateEngine, TreeEngine
from swift.infer_engine.protocol import GenerationRequest, RolloutOutput, SamplingParams
from swift.model.probe import build_policy
from swift.pipelines.assembly import build_trainer
from swift.rewards import ORM
from swift.rlhf_trainers.utils import collate, teacher_view
from swift.rollout.gym_env import Env, envs
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
from swift.template.transcript import Transcript, check_turn_separators
from swift.utils import UserError


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return turns.save_thinker(tmp_path_factory.mktemp("thinker"))


@pytest.fixture
def given(flags, thinker):
    def build(rlhf_type="grpo", **more):
        own = {"teacher_model": thinker, "lmbda": 1, "tuner_type": "full"} if rlhf_type == "gkd" else {}
        return flags(rlhf_type, **{"model": thinker} | turns.FLAGS | own | more)

    return build


def run(flags):
    return rlhf_main(RLHFArguments(**flags))


def assert_exact(result):
    assert Path(result["last_model_checkpoint"]).with_name("exact").exists()
    assert all(line["sampler_gap/max"] < 1e-3 and line.get("num_turns", 3) == 3 for line in result["log_history"])


@pytest.mark.parametrize("rlhf_type", ["grpo", "gkd"])
@pytest.mark.parametrize(
    "more", [{}, {"sampler_max_rows": 3}, {"share_prefixes": False}], ids=["tree", "few_rows", "plain"]
)
def test_the_built_in_sampler_trains_on_exactly_what_it_sampled(given, rlhf_type, more):
    assert_exact(run(given(rlhf_type, **more)))


@pytest.mark.parametrize(("rlhf_type", "is_async"), [("grpo", False), ("gkd", False), ("grpo", True)])
def test_servers_do_too(given, thinker, rlhf_type, is_async):
    with serving.in_thread(thinker) as first, serving.in_thread(thinker) as second:
        more = {"use_vllm": True, "vllm_server_base_url": [first, second], "async_generate": is_async}
        result = run(given(rlhf_type, **more, log_rollout_offpolicy_metrics=rlhf_type == "grpo"))
    assert_exact(result)
    assert result["log_history"][1]["staleness"] == is_async


def test_tree_gradients_equal_those_of_one_plain_row_for_each_turn(given):
    trainer = build_trainer(
        RLHFArguments(**given(tuner_type="full", beta=0, loss_type="dapo", per_device_train_batch_size=8))
    )
    spy = turns.Exact(trainer.args, trainer)
    spy.on_train_begin(None, None, None)
    samples = trainer.roll_out(outlives_step=False)
    rows = [(s.advantages, prompt, one.token_ids) for s in samples for prompt, one in spy.sampled[s.request_id]]
    tokens = sum(len(ids) for _, _, ids in rows)
    for advantage, prompt, ids in rows:
        logits = trainer.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        (-advantage * tiny.chosen((logits / 0.9).log_softmax(-1), ids).sum() / tokens).backward()
    expected = tiny.gradients(trainer.model)
    trainer.backward(samples)
    assert any(sample.branches for sample in samples)
    assert_same_gradients(tiny.gradients(trainer.model), expected)


def test_resuming_with_branches_still_to_be_trained_on(given):
    flags = given(callbacks=None, steps_per_generation=4, save_steps=1)
    last = Path(run(flags)["last_model_checkpoint"])
    resumed = run(flags | {"resume_from_checkpoint": last.with_name("checkpoint-1")})["last_model_checkpoint"]
    assert_same(*(load_file(Path(one, "adapter_model.safetensors")) for one in (last, resumed)), tolerance=0)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss", "deepseek_v3"])
def test_a_later_turn_computes_only_its_new_tokens_and_samples_as_the_plain_engine(family):
    policy, generator = build_policy(tiny.model(family), VOCAB_SIZE), torch.Generator().manual_seed(0)
    engine, params, read = TreeEngine(policy), SamplingParams(stop_ids=frozenset(range(0, VOCAB_SIZE, 12))), []
    stems = [tiny.random_ids(length, generator) for length in (200, 3)]
    prompts = {f"{n % 2}/{n}": stems[n % 2] for n in range(6)}
    for turn in range(3):
        added = {
            f"{name}#{turn}": GenerationRequest(tuple(ids), 9, seed) for seed, (name, ids) in enumerate(prompts.items())
        }
        expected, found = GenerateEngine(policy).advance(added, params), {}
        hook = policy.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: read.append(inputs[0].numel())
        )
        late = dict(list(added.items())[4:])  # these join while the others decode
        found |= engine.advance({key: one for key, one in added.items() if key not in late}, params)
        while len(found) < len(added):
            found, late = found | engine.advance(late, params), {}
        hook.remove()
        for number, (key, one) in enumerate(expected.items()):
            assert found[key].token_ids == one.token_ids
            assert_same(found[key].logprobs, one.logprobs)
            name = key.partition("#")[0]
            history = prompts[name] + one.token_ids
            prompts[name] = history[: len(history) - (number == 2) * 5] + tiny.random_ids(number, generator)
    assert sum(read) < 200 + 6 * 3 * (12 + 8)


def transcript_of(template, replies):
    transcript, messages = Transcript(template), []
    for ids in [*replies, None]:
        messages.append({"role": "user", "content": "Go on."})
        transcript.follow({"messages": messages})
        assert template.decode(transcript.ids) == template.render_prompt({"messages": messages})
        if ids:
            messages.append({"role": "assistant", "content": template.decode_reply(transcript.ids, ids)})
            transcript.add_reply(ids)
    return transcript.ids


def test_what_a_template_keeps_of_a_reply_keeps_its_sampled_ids():
    tokenizer = tiny.tokenizer(end_of_thought="</think>")
    tokenizer.add_tokens(["hello"])
    tokenizer.chat_template = turns.FORGETFUL
    template = get_template(tokenizer)
    split_word = template.tokenize("hel") + template.tokenize("lo é")
    assert template.tokenize("hello é") != split_word
    ids = transcript_of(template, [template.tokenize("Hm</think>\n") + split_word + template.tokenize(" "), split_word])
    assert str(ids).count(str(split_word)[1:-1]) == 2


def test_a_transcript_always_reads_as_the_template_writes():
    tokenizer, dice = tiny.tokenizer(end_of_thought="</think>"), random.Random(0)
    tokenizer.chat_template = turns.FORGETFUL
    template = get_template(tokenizer)
    alphabet = template.tokenize("é中 \n<a|</think>")
    for _ in range(300):
        transcript_of(template, [dice.choices(alphabet, k=dice.randint(1, 8)) for _ in range(3)])


def test_turn_separators_are_checked(template):
    check_turn_separators(template)
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Prepend(" ")  # as SentencePiece starts every text
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    with pytest.raises(UserError, match="cannot be followed turn by turn"):
        check_turn_separators(get_template(tokenizer))


@pytest.fixture
def rollout(make_trainer, monkeypatch):
    """The samples of one rollout under this scheduler."""

    def sample(scheduler=None, model=None, **more):
        if isinstance(scheduler, type):
            monkeypatch.setitem(multi_turns, "own", scheduler)
        name = "own" if isinstance(scheduler, type) else scheduler
        trainer = make_trainer(model or tiny.model(tie_word_embeddings=False), multi_turn_scheduler=name, **more)
        samples = trainer.roll_out(outlives_step=False)
        trainer.backward(samples)
        sample.line, sample.trainer = trainer.metrics.flush(), trainer
        assert sample.line.get("sampler_gap/max", 0) < 1e-3
        return samples

    return sample


def trained_ids(sample):
    return collate([sample], None, "cpu")["targets"].tolist()


def test_limits_on_length_and_which_turns_are_trained(rollout):
    for sample in rollout("insist", max_turns=3, loss_scale="last_round"):
        assert trained_ids(sample) == sample.response_token_ids[2]
    assert max(len(sample.completion_ids) for sample in rollout("insist", max_turns=3)) == 36
    for sample in rollout("insist", completion_length_limit_scope="total", model=tiny.model(**tiny.UNEVEN)):
        assert (len(sample.completion_ids), sample.is_truncated, sample.messages[-1]["role"]) == (12, True, "assistant")
    for sample in rollout("insist", model=tiny.model(max_position_embeddings=150)):
        assert 150 - 35 < len(sample.encoded["input_ids"]) <= 150 and sample.is_truncated


def test_a_step_may_put_its_own_tokens_in_a_reply_and_have_it_continued(rollout):
    class Observe(turns.Insist):
        def step(self, infer_request, response_choice, current_turn):
            ids, result = response_choice.token_ids, self.tokenizer.encode(" = 4")
            mask = [1] * len(ids) + [0] * len(result)
            ids.extend(result)
            infer_request.messages[-1]["content"] += " = 4"
            return {"infer_request": infer_request, "response_token_ids": ids, "response_loss_mask": mask}

    whole = [sample for sample in rollout(Observe, max_turns=2) if len(sample.response_token_ids[0]) == 16]
    for sample in whole:
        first, second = sample.response_token_ids
        assert sample.encoded["input_ids"] == sample.prompt_token_ids + first + second
        assert trained_ids(sample) == first[:-4] + second and len(sample.messages) == 2
    assert whole


@pytest.mark.parametrize("reports", ["nothing", "joined", "apart"])
def test_a_run_of_the_plugins_own(rollout, monkeypatch, reports):
    class Own(MultiTurnScheduler):
        async def run(self, infer_request, request_config, **kwargs):
            outputs = []
            for _ in range(2):
                aside = {"messages": [{"role": "user", "content": "Grade that."}]}
                response, _ = await asyncio.gather(
                    *(self.infer_engine.infer_async(one, request_config) for one in (infer_request, aside))
                )
                infer_request.messages.append({"role": "assistant", "content": response.choices[0].message.content})
                outputs.append(RolloutOutput(response, list(infer_request.messages), response.choices[0].token_ids))
                infer_request.messages.append({"role": "user", "content": "Again."})
            ids = [token for output in outputs for token in output.response_token_ids]
            kept[infer_request.uuid] = ids
            whole = RolloutOutput(response, outputs[-1].messages, [ids] * (reports == "joined"))
            return outputs if reports == "apart" else whole

    class Count(ORM):
        def __call__(self, completions, request_id, trajectory_inputs, **kwargs):
            return [len(trajectory_inputs[name]) for name in request_id]

    kept = {}
    for sample in rollout(Own, rewards=Count):
        assert trained_ids(sample) == kept[sample.request_id]
        assert sample.rewards == [2 if reports == "apart" else 1]


@pytest.mark.parametrize("name", ["math_tip_trick", "thinking_tips_scheduler"])
def test_the_built_in_schedulers_give_a_wrong_answer_a_second_turn(rollout, name):
    samples = rollout(name, model=tiny.model(tie_word_embeddings=False, **tiny.UNEVEN), max_completion_length=8)
    assert 2 in {sample.rollout_infos["num_turns"] for sample in samples}
    for sample in samples:
        has_tip = any(multi_turns[name].tips_prompt in message["content"] for message in sample.messages)
        assert has_tip == (sample.rollout_infos["num_turns"] == 2)


class Counting(Env):
    open_now = 0

    async def reset(self, config):
        Counting.open_now, self.left = Counting.open_now + 1, self.env_config.get("rounds", 2)
        return "Start.", {}, "Play."

    async def step(self, action):
        self.left -= 1
        if self.env_config.get("breaks"):
            raise ZeroDivisionError("no luck")
        await asyncio.sleep(self.env_config.get("waits", 0))
        return f"{self.left} left.", 0.5, not self.left, {}

    async def close(self):
        await asyncio.sleep(0)
        Counting.open_now -= 1


def test_environments_are_played_rewarded_and_always_closed(rollout, monkeypatch):
    monkeypatch.setitem(envs, "counting", Counting)
    rows = [
        {"query": "?", "env_config": '{"rounds": 9}'},
        {"query": "?", "solution": "4", "env_config": {"name": "math_env"}},
    ]
    samples = rollout(gym_env="counting", rows=rows, max_turns=3, rewards=None, dataset_shuffle=False)
    assert [sample.rewards for sample in samples] == [[1.5]] * 4 + [[0]] * 4
    assert [message["content"] for message in samples[0].messages if message["role"] != "assistant"] == [
        "Play.",
        "Start.",
        "8 left.",
        "7 left.",
    ]
    assert rollout.line["rewards/gym_reward/mean"] == 0.75
    rows = [{"query": "?", "env_config": {"breaks": True}}, {"query": "?", "env_config": {"waits": 100}}]
    with pytest.raises(ZeroDivisionError, match="Raised in GYMScheduler, on train_dataset"):
        rollout(gym_env="counting", rows=rows)
    assert Counting.open_now == 0


def test_a_signal_closes_the_environments(rollout, monkeypatch):
    class Interrupting(Counting):
        async def step(self, action):
            if Counting.open_now == 8 and not sent:
                sent.append(asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT))
            await asyncio.sleep(100)

    sent = []
    monkeypatch.setitem(envs, "counting", Interrupting)
    with pytest.raises(KeyboardInterrupt):
        rollout(gym_env="counting")
    assert Counting.open_now == 0


def test_a_cut_prompt_stays_cut_and_an_added_system_text_does_not(rollout, template):
    for sample in rollout("insist", max_turns=2, parts={"template": replace(template, max_length=20)}):
        assert sample.sequences[0].encoded["input_ids"][:20] == sample.prompt_token_ids
        assert template.decode(sample.encoded["input_ids"]).startswith("<|im_start|>user\n?<|im_end|>")
    for sample in rollout(gym_env="math_env", max_turns=1):
        assert template.decode(sample.encoded["input_ids"]).startswith("<|im_start|>system\nReason inside")


def test_a_prefill_starts_the_first_reply_only(rollout, template):
    rows = [{"prompt": [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Prefill"}]}]
    for sample in rollout("insist", max_turns=2, rows=rows):
        assert [message["content"].startswith("Prefill") for message in sample.messages[1::2]] == [True, False]
        assert template.decode(sample.encoded["input_ids"]).count("Prefill") == 1


def test_replies_that_finish_out_of_order_keep_their_own_prompts(rollout):
    class Both(MultiTurnScheduler):
        async def run(self, infer_request, request_config, **kwargs):
            quick = ({"messages": [{"role": "user", "content": "Quick."}]}, replace(request_config, max_tokens=1))
            answers = await asyncio.gather(*starmap(self.engine.infer_async, [(infer_request, request_config), quick]))
            return [RolloutOutput(one, None, [one.choices[0].token_ids]) for one in answers]

    for sample in rollout(Both, loss_scale="last_round"):
        assert sample.branches[0].encoded["input_ids"] == sample.prompt_token_ids + sample.response_token_ids[0]
        assert trained_ids(sample) == sample.completion_ids


@pytest.mark.parametrize("looks", [True, False])
def test_a_run_of_the_plugins_own_ends_when_it_is_out_of_room(rollout, looks):
    class Endless(MultiTurnScheduler):
        async def run(self, infer_request, request_config, **kwargs):
            while True:
                response = await self.infer_engine.infer_async(infer_request, request_config)
                self.append_assistant_completion(infer_request, response.choices[0].message.content)
                if looks and not response.choices[0].token_ids:
                    return RolloutOutput(response, infer_request.messages, rollout_infos={"own": True})
                infer_request.messages.append({"role": "user", "content": "More."})

    for sample in rollout(Endless, completion_length_limit_scope="total"):
        assert len(trained_ids(sample)) == 12 and sample.is_truncated and sample.messages[-1]["content"]
        assert ("own" in sample.rollout_infos) == looks


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma3", "deepseekv3", "phi3", "gptoss"]
)
def test_real_templates_can_be_followed_or_are_refused(name):
    tokenizer = tiny.tokenizer(bos_token="<s>")
    tokenizer.chat_template = getattr(chat_template_utils, f"{name}_chat_template")
    tokenizer.add_tokens(
        sorted(set(re.findall(r"<[|\uff5c][^<>\s]+>|<\w+_of_turn>", tokenizer.chat_template))), special_tokens=True
    )
    with pytest.raises(UserError, match="takes replies as they are written") if name == "gptoss" else nullcontext():
        check_turn_separators(get_template(tokenizer))
        assert len(transcript_of(get_template(tokenizer), [tokenizer.encode("Hi")] * 2)) > 20


def test_a_slow_trajectory_holds_up_no_other(rollout):
    class OneWaitsForTheRest(turns.Insist):
        async def on_turn_end(self, infer_request, response_choice, current_turn):
            if infer_request.uuid == "prompt-1/0":
                await asyncio.wait_for(others_done.wait(), 30)
            return {}

        async def on_trajectory_end(self, infer_request):
            ended.append(infer_request.uuid)
            if len(ended) == 7:
                others_done.set()

    ended, others_done = [], asyncio.Event()
    rollout(OneWaitsForTheRest, max_turns=3)
    assert ended[-1] == "prompt-1/0"


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "idefics3"])
def test_images_may_be_added_on_the_way(rollout, family):
    class Zoom(turns.Insist):
        def step(self, infer_request, response_choice, current_turn):
            infer_request.messages.append(
                {"role": "user", "content": "Closer: <image>" if current_turn == 1 else "So?"}
            )
            infer_request.images += [tiny.image(7, (16, 48))] * (current_turn == 1)
            return {"infer_request": infer_request}

    template, model = get_template(tiny.processor(family)), tiny.model(family, tie_word_embeddings=False)
    samples = rollout(Zoom, model, max_turns=3, rows=tiny.pictured_rows()[:2], parts={"template": template})
    assert {len(s.pictures.files) for s in samples if s.rollout_infos["num_turns"] == 3} == {1, 2}
    assert rollout.line["sampler_gap/max"] > 0


@pytest.mark.parametrize("top_k", [None, 20])
def test_a_remote_teacher_and_a_teachers_prompt_follow_every_branch(given, thinker, files, tmp_path, top_k):
    own = {"dataset": files["hinted_dataset"], "max_steps": 1, "callbacks": None, "gkd_logits_topk": top_k}
    flags = given("gkd" if top_k else "grpo", teacher_model=thinker, **own)
    with serving.in_thread(thinker, takes_weights=False) as url:
        remote = run(flags | {"teacher_model": None, "teacher_model_server": url})["log_history"][0]
    local = run(flags)["log_history"][0]
    assert local["num_branches"] > 1
    assert remote["grad_norm"] == pytest.approx(local["grad_norm"], rel=1e-3) and local["grad_norm"] > 0
    trainer = build_trainer(RLHFArguments(**flags))
    for sample in [sample for sample in trainer.draw() if sample.teacher_prompt]:
        view = teacher_view(sample)
        assert trained_ids(view) == trained_ids(sample)
        assert all(sample.teacher_prompt in trainer.template.decode(one.encoded["input_ids"]) for one in view.sequences)


def test_loss_scale_default_trains_a_datasets_earlier_replies(make_trainer, template):
    texts = [("user", "Hi"), ("assistant", "One"), ("user", "And?"), ("assistant", "Two")]
    rows = [{"messages": [{"role": role, "content": text} for role, text in texts]}]
    for loss_scale, expected in {"default": "One<|im_end|>Two<|im_end|>", None: "Two<|im_end|>"}.items():
        trainer = make_trainer(tiny.model(), tiny.model(seed=1), rows=rows, lmbda=0, loss_scale=loss_scale)
        assert template.decode(trained_ids(trainer.draw(with_reply=True)[0])) == expected


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"multi_turn_scheduler": "insits"}, "Did you mean insist"),
        ({"multi_turn_scheduler": "openenv_scheduler"}, "OpenEnv is not supported"),
        ({"gym_env": "math"}, "line 1: --gym_env math is unknown"),
        ({"gym_env": "math_env", "columns": '{"solution": "_"}', "dataset": "bare"}, "no solution column"),
        ({"tools": "search"}, "--tools search is unknown"),
    ],
)
def test_bad_flags_are_refused_before_weights_load(flags, tmp_path, monkeypatch, more, message):
    monkeypatch.setattr("swift.pipelines.models.load_model", lambda *args, **options: pytest.fail("weights loaded"))
    if "dataset" in more:
        more = more | {"dataset": tiny.write_jsonl(tmp_path / "bare.jsonl", [{"query": "?"}]), "columns": None}
    with pytest.raises(UserError, match=message):
        run(flags(**more))


def test_a_server_sends_a_schedulers_flags_to_the_trainer():
    with pytest.raises(UserError, match="give it to `swift rlhf`"):
        RolloutArguments(model="m", multi_turn_scheduler="insist")
