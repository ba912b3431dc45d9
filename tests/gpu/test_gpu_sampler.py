import pytest
import tiny
import torch
from tiny import VOCAB_SIZE, assert_same

from swift.infer_engine import GenerateEngine, TreeEngine
from swift.infer_engine.builtin import engine as engine_module
from swift.infer_engine.builtin.cuda_graphs import CudaGraphs
from swift.infer_engine.chat_engine import sync_engine
from swift.model.probe import build_policy
from swift.rl_core.requests import GenerationRequest, SamplingParams

PARAMS = SamplingParams(stop_ids=frozenset(range(0, VOCAB_SIZE, 60)))


def create_requests():
    generator = torch.Generator().manual_seed(0)
    prompts = [tuple(tiny.random_ids(length, generator)) for length in (200, 1, 64, 90)]
    return [GenerationRequest(prompts[seed % 4], 100, seed) for seed in range(44)]


def assert_samples_as_baseline(engine, policy):
    sync_engine(engine, policy)
    expected = GenerateEngine(policy).generate(create_requests(), PARAMS)
    for ours, theirs in zip(engine.generate(create_requests(), PARAMS), expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert_same(ours.logprobs, theirs.logprobs, 1e-3)
    engine.release()


@pytest.fixture
def captures(monkeypatch):
    captured, capture = [], CudaGraphs._capture
    monkeypatch.setattr(CudaGraphs, "_capture", lambda *inputs: captured.append(None) or capture(*inputs))
    return captured


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "qwen3_moe"])
def test_graphs_outlive_the_cache_and_see_new_weights(family, captures):
    policy = build_policy(tiny.model(family, lora=True), VOCAB_SIZE)
    engine = TreeEngine(policy, 64)
    assert_samples_as_baseline(engine, policy)
    capture_count, allocated = len(captures), torch.cuda.memory_allocated()
    assert "cuda_graphs" in policy.traits.fast_paths and capture_count > 1
    # Whatever takes the cache's old addresses must not be read or written.
    blockers = [torch.full((2**size,), torch.nan, device=tiny.DEVICE) for size in range(8, 22) for _ in range(4)]
    assert_samples_as_baseline(engine, policy)
    assert len(captures) == capture_count and all(blocker.isnan().all() for blocker in blockers)
    del blockers
    assert torch.cuda.memory_allocated() == allocated
    for name, weight in policy.named_parameters():
        weight.data *= 0.5 if "lora_B" in name else 1
    assert_samples_as_baseline(engine, policy)


def test_preemption_changes_no_token(monkeypatch):
    policy = build_policy(tiny.model(lora=True), VOCAB_SIZE)
    monkeypatch.setattr(engine_module, "get_available_memory", lambda device: 400_000)  # 78 pages
    assert_samples_as_baseline(TreeEngine(policy, 64), policy)


def test_a_model_too_large_to_copy_decodes_under_graphs(monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_COPY_SHARE", 0)
    policy = build_policy(tiny.model(lora=True), VOCAB_SIZE)
    assert_samples_as_baseline(TreeEngine(policy, 64), policy)
    assert "cuda_graphs" in policy.traits.fast_paths


def test_a_step_that_waits_for_the_host_runs_without_graphs(log):
    policy = build_policy(tiny.model(lora=True), VOCAB_SIZE)
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, output: output * int(inputs[0].min() >= 0)
    )
    assert_samples_as_baseline(TreeEngine(policy, 64), policy)
    assert log.text.count("runs without") == log.text.count("runs without cuda_graphs") == 1
    assert torch.rand(4, device=tiny.DEVICE).max() < 1  # the generator has left capture mode


def test_turns_reuse_their_pages():
    policy = build_policy(tiny.model(), VOCAB_SIZE)
    engine, prompts = TreeEngine(policy), [request.prompt_ids for request in create_requests()[:12]]
    sync_engine(engine, policy)
    for turn in range(3):
        added = {f"0/{index}#{turn}": GenerationRequest(ids, 30, index) for index, ids in enumerate(prompts)}
        expected, actual = GenerateEngine(policy).advance(added, PARAMS), engine.advance(added, PARAMS)
        while len(actual) < len(added):
            actual |= engine.advance({}, PARAMS)
        assert [actual[key].token_ids for key in added] == [expected[key].token_ids for key in added]
        prompts = [(*ids, *actual[key].token_ids, 7) for ids, key in zip(prompts, added, strict=True)]
