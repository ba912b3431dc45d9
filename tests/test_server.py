"""Rollout servers and remote teachers, on the built-in sampler. tests/real_vllm has the same against vLLM."""

import http.client
import json
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest
import safetensors.torch
import serving
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny import UNEVEN, assert_same, assert_same_gradients, gradients

from swift import RLHFArguments, rlhf_main
from swift.cli.main import main
from swift.infer_engine.buckets import from_buckets, to_buckets
from swift.infer_engine.own_copy_engine import OwnCopyEngine
from swift.infer_engine.remote_engine import RemoteEngine
from swift.model.export import adapter_rank, in_checkpoint_form, whole_weights
from swift.model.loading import skeleton
from swift.model.weights import Weights
from swift.rewards import orms
from swift.rlhf_trainers import GRPOTrainer
from swift.utils import UserError


@pytest.fixture(scope="module")
def server(files):
    with serving.in_thread(files["model"]) as url:
        yield url


@pytest.fixture(scope="module")
def teacher(files):
    with serving.in_thread(files["teacher_model"], takes_weights=False, max_logprobs=8) as url:
        yield url


def run(flags, *urls, **more):
    return rlhf_main(
        RLHFArguments(**flags | ({"use_vllm": True, "vllm_server_base_url": list(urls)} if urls else {}) | more)
    )


def weights(result):
    return load_file(next(Path(result["last_model_checkpoint"]).glob("*.safetensors")))


@pytest.mark.parametrize("tuner_type", ["lora", "full"])
@pytest.mark.parametrize("rlhf_type", ["grpo", "gkd"])
def test_servers_train_as_the_built_in_sampler_does(flags, files, server, rlhf_type, tuner_type):
    given = flags(rlhf_type, tuner_type=tuner_type, max_steps=3, adam_epsilon=1e-3, stop_words="e", top_k=50)
    with serving.in_thread(files["model"]) as second:
        result = run(given, server, second)
    assert_same(weights(result), weights(run(given)))
    assert all(
        line.get("sync_gap", 0) < 1e-4 and line.get("sampler_gap/max", 0) < 1e-4 for line in result["log_history"]
    )


@pytest.mark.parametrize("owner", [OwnCopyEngine, RemoteEngine], ids=["the stamp lies", "nothing is sent"])
def test_a_skipped_sync_is_caught(flags, files, monkeypatch, owner):
    load = owner.load_weights
    if owner is OwnCopyEngine:
        monkeypatch.setattr(owner, "load_weights", lambda self, weights, version: load(self, [], version))
    else:
        monkeypatch.setattr(owner, "load_weights", lambda self, weights, version: None)
    message = "not running the policy" if owner is OwnCopyEngine else "used the weights that it started with"
    with serving.in_thread(files["model"]) as url, pytest.raises(UserError, match=message):
        run(flags(), url)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        (
            "qwen3_moe",
            {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
    ],
    ids=str,
)
def test_exported_weights_are_a_plain_checkpoint_of_the_policy(tmp_path, family, options):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if "moe" in family else {}
    plain = tiny.model(family, tie_word_embeddings=not options, **sizes)
    plain.save_pretrained(tmp_path)
    saved, policy = load_file(tmp_path / "model.safetensors"), tiny.with_lora(plain, **options).eval()
    exported = dict(in_checkpoint_form(whole_weights(Weights(policy)), skeleton(plain.config)))
    assert exported.keys() == saved.keys()
    safetensors.torch.save_file({name: w.contiguous() for name, w in exported.items()}, tmp_path / "model.safetensors")
    ids = torch.tensor([[3, 4, 5, 6]], device=tiny.DEVICE)
    assert_same(type(plain).from_pretrained(tmp_path).to(tiny.DEVICE)(ids).logits, policy(ids).logits, 1e-3)
    assert adapter_rank(policy.get_base_model()) == (None if options else 4)


@pytest.mark.thorough
def test_100_syncs_leave_a_bf16_base_bit_identical(make_trainer, server):
    trainer = make_trainer(tiny.model(lora=True).bfloat16(), use_vllm=True, vllm_server_base_url=server, max_sync_gap=1)
    before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    for step in range(100):
        with trainer.sampler.serving(str(step), trainer.metrics):
            assert trainer.sampler.engine.info().weight_version.endswith(f"-{step}")
    assert_same(trainer.model.state_dict(), before, 0)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.lists(st.integers(1, 5), max_size=3), min_size=1, max_size=6), st.integers(4, 100))
def test_buckets_are_bounded_and_lose_nothing(shapes, limit):
    sent = {
        f"w.{n}": torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]) if shape else torch.tensor(1.0)
        for n, shape in enumerate(shapes)
    }
    buckets = [safetensors.torch.load(safetensors.torch.save(bucket)) for bucket in to_buckets(sent.items(), limit)]
    assert all(sum(piece.nbytes for piece in bucket.values()) <= limit for bucket in buckets)
    assert_same(dict(from_buckets(buckets)), sent, 0)


@pytest.mark.parametrize(
    ("rlhf_type", "more"), [("grpo", {}), ("grpo", {"top_p": 0.9, "steps_per_generation": 1}), ("gkd", {"lmbda": 1})]
)
def test_async_is_one_step_stale_and_resumes_exactly(flags, server, rlhf_type, more):
    given = flags(rlhf_type, async_generate=True, max_steps=4, save_steps=2, **more)
    unbroken = run(given, server)
    assert [line["staleness"] for line in unbroken["log_history"]] == [0, 1, 1, 1]
    assert rlhf_type == "gkd" or unbroken["log_history"][1]["clip_ratio/region_mean"] > 0
    resumed = run(
        given, server, resume_from_checkpoint=Path(unbroken["last_model_checkpoint"]).with_name("checkpoint-2")
    )
    assert_same(weights(resumed), weights(unbroken), 0)


def test_async_corrects_with_the_samplers_log_probs_as_a_pass_would(flags, server):
    given = flags(async_generate=True, max_steps=3, adam_epsilon=1e-3)
    from_sampler, from_pass = run(given, server), run(given, server, log_rollout_offpolicy_metrics=True)
    assert ["seconds/old_policy" in result["log_history"][0] for result in (from_sampler, from_pass)] == [False, True]
    assert_same(weights(from_sampler), weights(from_pass))


def test_async_rewards_run_in_the_main_thread_during_the_update(flags, server, monkeypatch):
    meeting, backward, threads = threading.Barrier(2, timeout=60), GRPOTrainer.backward, []

    def reward(completions):
        threads.append(threading.current_thread())
        if len(threads) == 2:
            meeting.wait()
        return list(range(len(completions)))

    def first_update_waits(self, samples):
        if self.state.global_step == 0:
            meeting.wait()
        backward(self, samples)

    monkeypatch.setitem(orms, "meets", reward)
    monkeypatch.setattr(GRPOTrainer, "backward", first_update_waits)
    run(flags(reward_funcs="meets", async_generate=True), server)
    assert threads == [threading.main_thread()] * 2


@pytest.mark.parametrize("temperature", [1, 0.7])
@pytest.mark.parametrize("is_gkd", [True, False])
def test_a_remote_teacher_teaches_as_a_local_one(make_trainer, files, teacher, is_gkd, temperature):
    local = type(tiny.model()).from_pretrained(files["teacher_model"])
    found = []
    for parts, more in [({"teacher_model": local}, {}), ({}, {"teacher_model_server": teacher})]:
        own = {"gkd_logits_topk": 5, "lmbda": 1} if is_gkd else {}
        trainer = make_trainer(
            tiny.model(lora=True, **UNEVEN),
            rows=tiny.hinted_rows(),
            is_gkd=is_gkd,
            parts=parts,
            temperature=temperature,
            **own,
            **more,
        )
        trainer.accumulate_gradients()
        found.append((trainer.metrics.flush()["loss"], gradients(trainer.model)))
    assert_same(found[1][0], found[0][0])
    assert_same_gradients(found[1][1], found[0][1])


@pytest.mark.parametrize(("rlhf_type", "metric"), [("gkd", "loss"), ("grpo", "teacher_kl")])
def test_a_column_picks_each_rows_teacher(flags, files, teacher, tmp_path, rlhf_type, metric):
    rows = [row | {"topic": "abc"[n % 3]} for n, row in enumerate(tiny.rows())]
    given = flags(
        rlhf_type, teacher_model=None, dataset=tiny.write_jsonl(tmp_path / "a.jsonl", rows), dataset_shuffle=False
    )
    with serving.in_thread(files["model"], takes_weights=False) as itself:
        teachers = json.dumps([{"url": itself, "tags": ["a"]}, {"url": teacher, "tags": ["b", "c"]}])
        given |= {"teacher_model_server": teachers, "gkd_logits_topk": 5}
        line = run(given, teacher_tag_key="topic")["log_history"][0]
        with pytest.raises(UserError, match=r"line 1 has dataset .* no teacher's tag"):
            run(given)
    assert abs(line[f"teachers/a/{metric}"]) < 1e-6 and line[f"teachers/b+c/{metric}"] > 0.01


def test_wrong_servers_are_explained_before_weights_load(flags, files, server, teacher, tmp_path, monkeypatch):
    tiny.tokenizer(reverse=True).save_pretrained(permuted := tiny.save(tmp_path / "permuted"))
    with ExitStack() as stack:
        other_shape, other_ids = (
            stack.enter_context(serving.in_thread(name)) for name in (files["teacher_model"], permuted)
        )
        monkeypatch.setenv("SWIFT_API_KEY", "right")
        locked = stack.enter_context(serving.in_thread(files["model"]))
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        monkeypatch.setenv("SWIFT_API_KEY", "wrong")
        monkeypatch.setattr("swift.pipelines.models.load_model", lambda *args, **options: pytest.fail("weights loaded"))
        taught = flags("gkd", teacher_model=None, gkd_logits_topk=9)
        for chosen, url, message in [
            (flags(), locked, "refused the key. Set SWIFT_API_KEY"),
            (flags(), other_shape, "serves .*teacher, which is not shaped like .*student"),
            (flags(), other_ids, "another vocabulary"),
            (flags(), teacher, "is `swift deploy`"),
            (flags(), f"{server}/elsewhere", "is not swift-rlhf's"),
            (
                flags(vllm_server_timeout=0.2),
                f"http://127.0.0.1:{silent.getsockname()[1]}",
                "did not answer within 0.2 s",
            ),
            (flags(structured_outputs_regex="a"), server, "cannot follow"),
            (taught | {"teacher_model_server": teacher}, None, "--max_logprobs 8"),
            (taught | {"teacher_model_server": other_ids}, None, "another vocabulary"),
            (taught | {"teacher_model_server": f"{server}/elsewhere"}, None, "is neither `vllm serve`"),
        ]:
            with pytest.raises(UserError, match=message):
                run(chosen, *filter(None, [url]))
        monkeypatch.undo()
        monkeypatch.setenv("SWIFT_API_KEY", "right")
        assert run(flags(), locked)["global_step"] == 2


def test_an_adapter_that_would_untie_the_head_is_refused(flags, server):
    with pytest.raises(UserError, match="are tied"):
        run(flags(modules_to_save="embed_tokens"), server)


def test_each_evaluation_has_the_present_weights(make_trainer, server):
    trainer = make_trainer(
        tiny.model(), parts={"eval_dataset": tiny.rows(2)}, use_vllm=True, vllm_server_base_url=server
    )
    before = trainer.evaluate()["eval_reward"]
    trainer.model.load_state_dict(tiny.model(seed=1).state_dict())
    assert trainer.evaluate()["eval_reward"] != before


def test_a_servers_context_bounds_samples_and_not_the_datasets_responses(make_trainer, files):
    with serving.in_thread(files["model"], vllm_max_model_len=40) as url:
        settings = {"use_vllm": True, "vllm_server_base_url": url, "max_completion_length": 4}
        trainer = make_trainer(tiny.model(), tiny.model(seed=1), **settings)
        longest = [max(len(s.encoded["input_ids"]) for s in trainer.draw(with_reply)) for with_reply in (False, True)]
    assert longest[0] <= 40 < longest[1]


def test_every_route_needs_the_key(files, monkeypatch):
    monkeypatch.setenv("SWIFT_API_KEY", "right")
    routes = [
        "GET /health",
        "POST /generate/",
        "POST /score/",
        "POST /detokenize/",
        "PUT /weights/a/0/",
        "POST /weights/a/",
    ]
    with serving.in_thread(files["model"]) as url, httpx.Client(base_url=url, trust_env=False) as client:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert {client.request(*route.split(), headers=headers).status_code for route in routes} == {401}


def test_bad_requests_are_refused_and_change_nothing(server, teacher):
    def generate(prompt, **more):
        return {"json": {"prompts": [prompt], "requests": [{"prompt": 0, "max_new_tokens": 1, "seed": 0}]} | more}

    def bucket(name, weight):
        return safetensors.torch.save(next(to_buckets([(name, weight)])))

    with serving.create_client(server) as client:
        before = client.get("/health/").json()
        for body, status, message in [
            (generate([999]), 400, "beyond this model's"),
            (generate([3] * 512), 400, "context has 512"),
            (generate([3], temperature=0), 400, "temperature"),
            (generate([3], weights_path="/tmp"), 400, "weights_path"),
            (generate([3]) | {"headers": {"Origin": "http://page.example"}}, 403, "loopback"),
            (generate([3]) | {"headers": {"Host": "page.example"}}, 403, "loopback"),
            ({"content": iter([b"{}"])}, 411, "length"),
        ]:
            response = client.post("/generate/", **body)
            assert (response.status_code, message in response.text) == (status, True)
        for content, message in [
            (b"not safetensors", "cannot be read"),
            (bucket("model.norm.weight", torch.ones(3)), "does not fit"),
            (bucket("model.norm.weight", torch.ones(32)), "is missing"),
            (bucket("model.layers.0.mlp.up_proj.lora_A.weight", torch.ones(4, 32)), "does not fit"),
        ]:
            client.put("/weights/v/0/", content=content).raise_for_status()
            assert message in client.post("/weights/v/").text
        assert "larger than the model" in client.put("/weights/v/0/", content=bytes(2**21)).text
        assert client.get("/health/").json() == before
        assert "stay as they are" in client.put(f"{teacher}/weights/v/0/", content=b"").text
    connection = http.client.HTTPConnection(server.removeprefix("http://"))
    connection.request("POST", "/generate/", headers={"Content-Length": str(2**40)} | serving.get_auth_headers())
    assert connection.getresponse().status == 413
    connection.close()


def test_a_busy_port_and_an_open_address_without_a_key_are_refused(server, monkeypatch, capsys):
    monkeypatch.delenv("SWIFT_API_KEY", raising=False)
    assert main(["rollout", "--model", "unread", "--port", server.rpartition(":")[2]]) == 2
    assert "Address already in use. Give another --port." in capsys.readouterr().err
    assert main(["deploy", "--model", "unread", "--host", "0.0.0.0"]) == 2
    assert "needs a key" in capsys.readouterr().err


def test_killing_a_server_loses_nothing_and_leaves_no_replica(flags, files, server, tmp_path, monkeypatch):
    options = {"model": files["model"], "port": 0, "infer_backend": "transformers", "vllm_data_parallel_size": 2}
    with serving.in_process(serving.command("rollout", options), tmp_path / "log") as (process, url):
        replicas = psutil.Process(process.pid).children(recursive=True)

        def reward(completion_ids, trainer_state):
            if trainer_state.global_step == 1:
                process.kill()
            return [ids[0] for ids in completion_ids]

        monkeypatch.setitem(orms, "killing", reward)
        given = flags(reward_funcs="killing", max_steps=4, vllm_server_timeout=1, adam_epsilon=1e-3)
        with pytest.raises(UserError, match=f"The rollout server at {url} stayed away"):
            run(given, url)
    assert len(replicas) >= 2 and all(left.status() == "zombie" for left in psutil.wait_procs(replicas, 20)[1])
    (saved,) = tmp_path.glob("out/*/checkpoint-*")
    assert saved.name == "checkpoint-2"
    assert_same(weights(run(given, server, resume_from_checkpoint=saved)), weights(run(given, server)))


def test_everything_else_works_beside_a_vllm_that_raises(flags, tmp_path):
    (tmp_path / "vllm.py").write_text("raise RuntimeError('built for another CUDA')")
    words = serving.command("rlhf", flags())[3:]
    script = f"from swift.cli.main import main; assert [main({words}), main({words} + ['--use_vllm'])] == [0, 2]"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "vLLM cannot be imported (built for another CUDA)" in result.stderr
