"""A server's key file, malformed, abandoned and retried requests, and the options that vLLM starts with."""

import http.client
import json
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import serving
import tiny
import torch
from transformers import AutoConfig

from swift import RLHFArguments, rlhf_main
from swift.arguments.engine_flags import RemoteFlags
from swift.infer_engine import RequestConfig, TransformersEngine, TreeEngine, user_key
from swift.infer_engine.connection import Connection
from swift.infer_engine.generate_engine import GenerateEngine
from swift.infer_engine.own_copy_engine import OwnCopyEngine
from swift.infer_engine.remote_engine import RemoteEngine
from swift.infer_engine.vllm_weights import split_gpt_oss_weights
from swift.rl_core.requests import GenerationRequest, SamplingParams
from swift.utils import UserError


@pytest.fixture(scope="module")
def server(files):
    with serving.in_thread(files["model"]) as url:
        yield url


@pytest.fixture
def key_path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return user_key.get_key_path()


def connect_engine(url):
    return RemoteEngine(Connection(url, "rollout server", RemoteFlags(vllm_server_timeout=5)))


def test_a_loopback_server_needs_the_key_from_a_private_file(files, key_path, monkeypatch):
    routes = ["PUT /weights/a/0/", "POST /weights/a/", "POST /generate/", "POST /advance/", "POST /score/"]
    with serving.in_thread(files["model"]) as url, httpx.Client(base_url=url, trust_env=False) as client:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert {client.request(*route.split(), headers=headers).status_code for route in routes} == {401}
        assert client.get("/health/").status_code == 200
        assert connect_engine(url).decode([5]) == tiny.tokenizer().decode([5])
        monkeypatch.setenv("SWIFT_API_KEY", "for a remote teacher")
        assert connect_engine(url).decode([5]) == tiny.tokenizer().decode([5])
    assert [path.stat().st_mode & 0o777 for path in (key_path.parent, *key_path.parent.iterdir())] == [0o700, 0o600]


def test_servers_that_start_together_share_one_key(key_path):
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: user_key.ensure_user_key(), range(8))) == {key_path.read_text()}


def test_a_key_file_that_others_can_read_is_refused(key_path):
    user_key.ensure_user_key()
    key_path.chmod(0o644)
    with pytest.raises(UserError, match="have mode 600"):
        user_key.ensure_user_key()


@pytest.mark.parametrize(
    ("host", "status", "expects_key"),
    [("127.0.0.1", 401, True), ("[::1]", 401, True), ("127.0.0.1", 404, False), ("localhost.invalid", 401, False)],
)
def test_the_user_key_goes_only_to_loopback_after_a_401(key_path, monkeypatch, host, status, expects_key):
    sent_headers = []

    def respond(transport, request):
        sent_headers.append(request.headers.get("authorization"))
        return httpx.Response(status)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", respond)
    connection, key = Connection(f"http://{host}:1", "teacher", RemoteFlags()), user_key.ensure_user_key()
    with pytest.raises(UserError):
        connection.call("GET", "/health")
    assert sent_headers == ([None, f"Bearer {key}"] if expects_key else [None])


MALFORMED_COUNT = 20_000
BAD_ITEMS = [-1] * MALFORMED_COUNT
UNKNOWN_FIELDS = dict.fromkeys(map(str, range(MALFORMED_COUNT)), 0)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        pytest.param("generate", {"prompts": [BAD_ITEMS]}, id="token_ids"),
        pytest.param("generate", {"prompts": BAD_ITEMS}, id="prompts"),
        pytest.param("generate", {"requests": BAD_ITEMS}, id="requests"),
        pytest.param("generate", {"images": UNKNOWN_FIELDS}, id="images"),
        pytest.param("generate", {"images": {0: {"files": BAD_ITEMS, "size": BAD_ITEMS}}}, id="image_fields"),
        pytest.param("generate", UNKNOWN_FIELDS, id="unknown_fields"),
        pytest.param("advance", {"keys": BAD_ITEMS, "awaited": BAD_ITEMS}, id="keys"),
        pytest.param("score", {"requests": BAD_ITEMS}, id="score"),
        pytest.param("detokenize", {"tokens": BAD_ITEMS}, id="detokenize"),
    ],
)
def test_a_malformed_body_takes_memory_in_proportion_to_its_size(server, route, fields):
    content, headers = json.dumps(fields), {"Content-Type": "application/json"}
    with serving.create_client(server) as client:
        client.post(f"/{route}/", json={})  # imports and caches
        tracemalloc.start()
        try:
            response = client.post(f"/{route}/", content=content, headers=headers)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert response.status_code == 400 and len(response.text) < 400
    assert peak_bytes < 25 * len(content)


@pytest.mark.parametrize("sampler", ["tree", "generate"])
def test_abandoned_requests_do_not_block_the_server(files, monkeypatch, sampler):
    if sampler == "generate":
        monkeypatch.setattr("swift.infer_engine.own_copy_engine.built_in_engine", GenerateEngine)
    generate, events = OwnCopyEngine.generate, []

    def record_generate(self, requests, params):
        events.append(("started", len(requests)))
        generations = generate(self, requests, params)
        events.append(("finished", len(requests)))
        return generations

    monkeypatch.setattr(OwnCopyEngine, "generate", record_generate)
    with serving.in_thread(files["model"]) as url, serving.create_client(url) as client:
        expected = client.post("/generate/", json=serving.build_body(2, 4)).json()
        running = http.client.HTTPConnection(url.removeprefix("http://"))
        headers = serving.get_auth_headers() | {"Content-Type": "application/json"}
        running.request("POST", "/generate/", json.dumps(serving.build_body(1024, 500)), headers)
        deadline = time.monotonic() + 60
        while ("started", 1024) not in events and time.monotonic() < deadline:
            time.sleep(0.01)
        with pytest.raises(httpx.ReadTimeout):  # abandoned in the queue
            client.post("/generate/", json=serving.build_body(3, 4), timeout=0.2)
        client.get("/health/")  # a round trip, so that the server has seen that disconnect
        running.close()
        assert client.post("/generate/", json=serving.build_body(2, 4)).json() == expected
    assert events == [("started", 2), ("finished", 2), ("started", 1024), ("started", 2), ("finished", 2)]


def test_a_retried_advance_loses_and_repeats_no_turn(server, monkeypatch):
    def sample_turns(seed):
        added = {f"0/{index}#0": GenerationRequest((3, 4), 1 + 5 * index, seed + index) for index in range(3)}
        finished = engine.advance(added, SamplingParams())
        while len(finished) < len(added):
            finished |= engine.advance({}, SamplingParams())
        return {key: generation.token_ids for key, generation in finished.items()}

    def lose_first_response(*arguments, **options):
        send(*arguments, **options)
        return send(*arguments, **options)

    def record_advance(self, added, params):
        started_keys.extend(added)
        return advance(self, added, params)

    engine, advance, started_keys = connect_engine(server), OwnCopyEngine.advance, []
    expected, send = [sample_turns(0), sample_turns(10)], engine.connection.call
    monkeypatch.setattr(engine.connection, "call", lose_first_response)
    monkeypatch.setattr(OwnCopyEngine, "advance", record_advance)
    monkeypatch.setattr("swift.server.app.MAX_REQUESTS", 3)  # which unreleased results would exceed
    assert [sample_turns(0), sample_turns(10)] == expected and expected[0] != expected[1]
    assert len(started_keys) == 6


def test_turns_refresh_the_text_that_checks_a_sync(make_trainer, server, monkeypatch):
    trainer, probes = make_trainer(tiny.model(), use_vllm=True, vllm_server_base_url=server), []
    sampler, score = trainer.sampler, trainer.sampler.engine.score
    monkeypatch.setattr(sampler.engine, "score", lambda requests: probes.extend(requests) or score(requests))
    with sampler.serving("first", trainer.metrics):
        finished = sampler.advance({"0/0#1": GenerationRequest((7, 8, 9), 10, 0)}, SamplingParams())
        while not finished:
            finished = sampler.advance({}, SamplingParams())
    with sampler.serving("second", trainer.metrics):
        assert probes[-1].token_ids == (7, 8, 9, *finished["0/0#1"].token_ids)


def test_a_server_reports_its_eos_token_ids(tmp_path):
    with serving.in_thread(tiny.save(tmp_path / "model", eos_token_id=[7, 9]), takes_weights=False) as url:
        assert connect_engine(url).eos_token_ids == {7, 9, tiny.tokenizer().eos_token_id}


def test_a_long_chat_request_keeps_its_system_text(template, monkeypatch):
    engine, prompts = TransformersEngine(tiny.model(), template=template), []
    generate = TreeEngine.generate

    def record_generate(self, requests, params):
        prompts.append(requests[0].prompt_ids)
        return generate(self, requests, params)

    def infer(system):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "a b " * 600 + "END"}]
        engine.infer([{"messages": messages}], RequestConfig(max_tokens=2))

    monkeypatch.setattr(TreeEngine, "generate", record_generate)
    infer("Grade it.")
    assert len(prompts[-1]) <= 510 and all(part in template.decode(prompts[-1]) for part in ("Grade it.", "END"))
    with pytest.raises(UserError, match="even without its user content"):
        infer("Grade it. " * 600)


@pytest.fixture
def get_vllm_options(flags, monkeypatch):
    """Run until a colocated engine calls `vllm.LLM`, which this environment lacks, and return the options."""

    def run(**overrides):
        recorded = {}

        def record_options(model, **options):
            recorded.update(options)
            raise ValueError("recorded")

        for module in ("swift.infer_engine.vllm_engine", "swift.rlhf_trainers.engines"):
            monkeypatch.setattr(f"{module}.import_vllm", lambda: SimpleNamespace(LLM=record_options))
        with pytest.raises(UserError, match="recorded"):
            rlhf_main(RLHFArguments(**flags(use_vllm=True, **overrides)))
        return recorded

    return run


def test_colocated_vllm_loads_the_model_revision(get_vllm_options):
    assert get_vllm_options(model_revision="v2")["revision"] == "v2"


def test_vllm_unquantizes_an_mxfp4_checkpoint_only_for_whole_weights(get_vllm_options, tmp_path):
    model = tiny.save_mxfp4(tmp_path / "packed", intermediate_size=32)
    options = get_vllm_options(model=model, config_overrides={"sliding_window": 7})
    config = options["hf_overrides"](AutoConfig.from_pretrained(model))
    assert options["load_format"] == "dummy" and config.sliding_window == 7
    assert not hasattr(config, "quantization_config")
    assert "load_format" not in get_vllm_options(model=model, vllm_enable_lora=True, target_modules="q_proj")


def test_gpt_oss_experts_are_split_and_sinks_collected():
    weights, sinks = tiny.model("gpt_oss").state_dict(), {}
    split = dict(split_gpt_oss_weights(weights.items(), sinks))
    prefix = "model.layers.1.mlp.experts"
    assert torch.equal(split[f"{prefix}.3.w13_weight"], weights[f"{prefix}.gate_up_proj"][3])
    assert sum(map(torch.numel, split.values())) == sum(map(torch.numel, weights.values()))
    assert list(sinks) == [f"model.layers.{index}.self_attn.sinks" for index in range(2)]
