"""The sampler's scheduler and page allocator, on a simulated pool whose slots hold the token prefix that wrote them."""

from collections import Counter

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swift.infer_engine import GenerateEngine, TreeEngine
from swift.infer_engine.builtin import engine as engine_module
from swift.infer_engine.builtin.scheduler import Row, Scheduler
from swift.infer_engine.chat_engine import sync_engine
from swift.kernels.kv_pool import NULL_PAGE, PAGE_SIZE
from swift.model.probe import build_policy
from swift.rl_core.requests import GenerationRequest, SamplingParams

# A prompt is runs of equal tokens, so that prompts often share pages and parts of pages.
PROMPTS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 40)), min_size=1, max_size=3).map(
    lambda runs: tuple(token for token, count in runs for _ in range(count))
)
# Each has a prompt, a group size, a token limit, and a number of further turns.
GROUPS = st.lists(st.tuples(PROMPTS, st.integers(1, 5), st.integers(1, 40), st.integers(0, 2)), min_size=1, max_size=5)
LONGEST_PAGES = (120 + 3 * 41) // PAGE_SIZE + 2


class SimulatedRunner:
    def __init__(self, scheduler):
        self.scheduler, self.slots, self.computed_count = scheduler, {}, 0

    def write(self, row, token_ids, position, is_prefill=False):
        page = row.pages[position // PAGE_SIZE]
        # A prefill fills its pages before those who share them read any.
        assert self.scheduler.allocator.get_reference_count(page) == 1 or (is_prefill and page not in self.read_pages)
        self.slots[page, position % PAGE_SIZE] = token_ids[: position + 1]

    def check_cache(self, row):
        for position in range(row.cached_length):
            slot = (row.pages[position // PAGE_SIZE], position % PAGE_SIZE)
            assert self.slots[slot] == row.token_ids[: position + 1]

    def step(self, step_count):
        scheduler = self.scheduler
        scheduler.reserve_pages(step_count)
        self.read_pages = {page for row in scheduler.running for page in row.pages}
        while prefills := scheduler.admit_rows(step_count, max_tokens=100):
            for (row, *_), start in prefills:
                self.computed_count += row.cached_length - start
                for position in range(start, row.cached_length):
                    self.write(row, row.token_ids, position, is_prefill=True)
            for source, target in (pair for prefill in prefills for pair in prefill.list_page_copies()):
                assert scheduler.allocator.get_reference_count(target) == 1
                self.slots |= {(target, offset): self.slots.get((source, offset)) for offset in range(PAGE_SIZE)}
            self.read_pages = {page for row in scheduler.running for page in row.pages}
        self.check_tables()
        for _ in range(min(step_count, *(row.remaining_tokens for row in scheduler.running))):
            for row in scheduler.running:
                self.write(row, row.token_ids, row.cached_length)
                token = (row.request.seed + row.cached_length) // 7 % 2
                row.generation.extend([token], [0.0], row.params, row.request.max_new_tokens)
        for row in scheduler.running:
            self.check_cache(row)
        return scheduler.remove_finished_rows()

    def check_tables(self):
        allocator, rows = self.scheduler.allocator, self.scheduler.running
        counts = Counter(page for row in rows for page in row.pages)
        assert NULL_PAGE not in counts and max(counts) < allocator.page_count <= allocator.max_pages
        assert all(allocator.get_reference_count(page) == counts[page] for page in range(allocator.page_count))
        assert allocator.available_count == allocator.max_pages - 1 - len(counts)
        for indices, length in self.scheduler.list_shared_prefixes():
            assert len({tuple(rows[index].pages[: length // PAGE_SIZE]) for index in indices}) == 1
            assert all(length <= rows[index].cached_length for index in indices)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(GROUPS, st.integers(1, 8), st.integers(LONGEST_PAGES, 60), st.sampled_from([4, 16, 32]), st.booleans())
def test_no_page_leaks_or_is_written_while_shared(groups, max_rows, max_pages, step_count, caches_prefixes):
    scheduler = Scheduler(max_rows, max_pages, caches_prefixes)
    runner, turns_left = SimulatedRunner(scheduler), {}
    for prompt, size, limit, turn_count in groups:
        rows = [
            Row(GenerationRequest(prompt, limit, n), SamplingParams(), "key" if turn_count else None)
            for n in range(size)
        ]
        scheduler.add_rows(rows)
        turns_left |= dict.fromkeys(rows, turn_count)
    while turns_left:
        for row in runner.step(step_count):
            assert len(row.generation.token_ids) == row.request.max_new_tokens and not row.pages
            if turn_count := turns_left.pop(row):
                request = GenerationRequest((*row.token_ids, 1), row.request.max_new_tokens, row.request.seed)
                turns_left[next_row := Row(request, row.params, "key")] = turn_count - 1
                scheduler.add_rows([next_row])
        assert len(scheduler.running) <= max_rows
    assert not scheduler.waiting and scheduler.allocator.available_count == max_pages - 1


def test_a_group_and_a_system_prompt_are_computed_and_stored_once():
    scheduler, system = Scheduler(64, 1000, caches_prefixes=True), (1,) * 64
    prompts = [system + (token,) * 49 for token in (2, 3)]
    scheduler.add_rows([Row(GenerationRequest(ids, 16, n), SamplingParams()) for ids in prompts for n in range(8)])
    (runner := SimulatedRunner(scheduler)).step(8)
    assert runner.computed_count == 64 + 2 * 48
    assert scheduler.allocator.page_count == 1 + 4 + 2 * 3 + 16
    assert scheduler.list_shared_prefixes() == [(list(range(8)), 112), (list(range(8, 16)), 112)]


def create_requests():
    generator = torch.Generator().manual_seed(0)
    prompts = [tuple(tiny.random_ids(length, generator)) for length in (70, 5, 33)]
    return [GenerationRequest(prompts[seed % 3], 60, seed) for seed in range(9)]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_preemption_changes_no_token(family, monkeypatch):
    policy, params = (
        build_policy(tiny.model(family, lora=True), tiny.VOCAB_SIZE),
        SamplingParams(repetition_penalty=1.3),
    )
    engine, released = TreeEngine(policy), []
    sync_engine(engine, policy)
    expected, release = GenerateEngine(policy).generate(create_requests(), params), Scheduler._release
    page_bytes = engine._runner.pool.page_bytes
    monkeypatch.setattr(engine_module, "get_available_memory", lambda device: 25 * page_bytes)
    monkeypatch.setattr(
        Scheduler, "_release", lambda self, row, **options: released.append(row) or release(self, row, **options)
    )
    assert [one.token_ids for one in engine.generate(create_requests(), params)] == [one.token_ids for one in expected]
    assert len(released) > len(expected) and engine._runner.pool.page_count <= 20


def test_a_sequence_that_outgrows_the_cache_is_an_error_and_the_engine_recovers(monkeypatch):
    engine = TreeEngine(build_policy(tiny.model(), tiny.VOCAB_SIZE))
    monkeypatch.setattr(engine_module, "get_available_memory", lambda device: 8 * 4096)
    with pytest.raises(MemoryError, match="room for 80 tokens"):
        engine.generate(create_requests(), SamplingParams())
    assert len(engine.generate(create_requests()[1:2], SamplingParams())[0].token_ids) == 60


def test_rows_of_one_batch_keep_their_own_parameters():
    policy = build_policy(tiny.model(), tiny.VOCAB_SIZE)
    engine, actual, expected = TreeEngine(policy), {}, {}
    all_params = [SamplingParams(0.5), SamplingParams(top_k=3), SamplingParams(repetition_penalty=2)]
    for index, request in enumerate(create_requests()):
        added, params = {f"0/{index}#0": request}, all_params[index // 3]
        actual |= engine.advance(added, params)
        expected |= GenerateEngine(policy).advance(added, params)
    while len(actual) < len(expected):
        actual |= engine.advance({}, params)
    assert {key: one.token_ids for key, one in actual.items()} == {key: one.token_ids for key, one in expected.items()}


def test_a_failed_call_loses_no_other_callers_turn():
    def fail(token_ids):
        raise torch.OutOfMemoryError

    policy, params = build_policy(tiny.model(), tiny.VOCAB_SIZE), SamplingParams()
    engine, added = TreeEngine(policy), {"0/0#0": create_requests()[0]}
    actual = engine.advance(added, params)
    with pytest.raises(torch.OutOfMemoryError):
        engine.generate([GenerationRequest((3, 4), 9, 0, on_tokens=fail)], params)
    for _ in range(20):
        actual |= engine.advance({}, params)
    assert actual["0/0#0"].token_ids == GenerateEngine(policy).advance(added, params)["0/0#0"].token_ids
