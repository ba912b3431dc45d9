"""Each fast path against its plain twin, in fp32, on whatever device there is. Needs no network and no weights."""

from contextlib import nullcontext
from functools import partial

import families
import pytest
import tiny
import torch
from tiny import DEVICE, VOCAB_SIZE, assert_same, assert_same_gradients, gradients
from torch.utils.flop_counter import FlopCounterMode

from swift.infer_engine import GenerateEngine, TreeEngine
from swift.infer_engine.chat_engine import built_in_engine
from swift.kernels import attention as attention_kernels
from swift.kernels import onednn
from swift.model import attention
from swift.model import head as head_module
from swift.model.adapters import language_model, merged_weights
from swift.model.attention import TreeAttention
from swift.model.checkpointing import set_gradient_checkpointing, train_without_dropout
from swift.model.head import Head, Teacher
from swift.model.probe import build_policy
from swift.rl_core.losses import distillation_loss, generalized_jsd
from swift.rl_core.requests import GenerationRequest, SamplingParams
from swift.rl_core.tree import PrefixTree
from swift.rlhf_trainers.utils import collate
from swift.utils import UserError

TEMPERATURE = 0.7
CHECKPOINTING = {"off": (False, None), "on": (True, None), "reentrant": (True, {"use_reentrant": True})}
TEXT_FAMILIES = [family for family in families.TEXT if family not in families.VISION]
STEP_ASIDE = ("granitemoehybrid",)


def dense_logprobs(model, samples):
    """[N, V] at every reply token: one row at a time through the stock model, with all of its logits."""
    parts = []
    for sample in samples:
        ids = torch.tensor([sample.prompt_token_ids + sample.response_token_ids], device=DEVICE)
        logits = model(input_ids=ids).logits[0, len(sample.prompt_token_ids) - 1 : -1, :VOCAB_SIZE]
        parts.append((logits / TEMPERATURE).log_softmax(-1))
    return torch.cat(parts)


def backward_unevenly(values):
    (values * torch.linspace(-1, 2, len(values), device=DEVICE)).mean().backward()


def check_scores(model, checkpointing="off", share_prefixes=True, beta=None):
    samples = tiny.uneven_samples()
    inputs = collate(samples, None, DEVICE)
    teacher_head = Head(torch.nn.Linear(5, VOCAB_SIZE + 3, device=DEVICE), VOCAB_SIZE)
    teacher_hidden = torch.randn(len(inputs["targets"]), 5, device=DEVICE)
    teacher = (teacher_head.projection(teacher_hidden).detach()[:, :VOCAB_SIZE] / TEMPERATURE).log_softmax(-1)
    dense = dense_logprobs(model, samples)
    logprobs = dense.gather(1, inputs["targets"][:, None])[:, 0]
    expected = logprobs if beta is None else generalized_jsd(dense, teacher, beta)
    backward_unevenly(expected)
    expected_gradients = gradients(model)

    policy = build_policy(model, VOCAB_SIZE, share_prefixes)
    set_gradient_checkpointing(language_model(model), *CHECKPOINTING[checkpointing])
    train_without_dropout(model)
    handed_over = None if beta is None else Teacher(teacher_head, teacher_hidden, partial(distillation_loss, beta=beta))
    with onednn.prepacked(model):
        scores = policy(**inputs, temperature=TEMPERATURE, teacher=handed_over)
        backward_unevenly(scores.values)
    actual_gradients = gradients(model)
    assert_same(scores.values, expected)
    assert_same(scores.logprobs, logprobs)
    assert_same_gradients(actual_gradients, expected_gradients)
    assert all(gradient.any() for name, gradient in actual_gradients.items() if "lora_" in name)
    return policy


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setitem(head_module.CHUNK_TOKENS, DEVICE.type, 50)
    monkeypatch.setattr(attention_kernels, "MAX_KEYS_KEPT", 140)  # so that some tiles are kept and some recomputed


@pytest.mark.parametrize("beta", [None, 0.3], ids=["logprob", "divergence"])
@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
@pytest.mark.parametrize("lora", [True, False], ids=["frozen_head", "trainable_tied_head"])
def test_tree_and_chunked_head(lora, checkpointing, beta):
    assert check_scores(tiny.model(lora=lora), checkpointing, beta=beta).uses_tree


@pytest.mark.parametrize("block_tokens", [1, 1024])
@pytest.mark.parametrize("window", [None, 5])
def test_the_gpus_kernel_and_other_block_sizes(monkeypatch, block_tokens, window):
    monkeypatch.setitem(attention.BLOCK_TOKENS, DEVICE.type, block_tokens)
    assert check_scores(tiny.model("mistral", sliding_window=window)).uses_tree
    monkeypatch.setattr(attention_kernels, "tiled_attention", attention_kernels.fused_attention)
    assert check_scores(tiny.model("mistral", sliding_window=window)).uses_tree


def test_tied_tokens_share_the_accuracy():
    logprobs = torch.tensor([[0.0, 0, 0, 0], [3, 1, 1, 0], [3, 1, 1, 0], [torch.nan] * 4]).log_softmax(-1)
    assert head_module.is_likeliest(logprobs, logprobs[range(4), [2, 0, 1, 0]]).tolist() == [0.25, 1, 0, 0]


def test_a_model_too_large_to_prepack_with_a_padded_head(monkeypatch):
    monkeypatch.setattr(onednn, "MAX_COPY_BYTES", 0)
    check_scores(tiny.model("qwen2", lora=True, vocab_size=VOCAB_SIZE + 61))


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
def test_padded_rows(checkpointing):
    assert not check_scores(tiny.model(lora=True), checkpointing, share_prefixes=False).uses_tree


@pytest.mark.parametrize(
    "options", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}, {"use_dora": True}]
)
def test_other_adapters(options):
    policy = check_scores(tiny.with_lora(tiny.model(tie_word_embeddings=False), **options))
    check_greedy(policy, TreeEngine(policy))


@pytest.mark.parametrize(("lora", "checkpointing"), [(False, "off"), (False, "reentrant"), (True, "on")])
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_families_are_right_on_the_tree_or_step_aside(family, lora, checkpointing, log):
    policy = check_scores(tiny.model(family, lora=lora), checkpointing)
    assert policy.uses_tree == (family not in STEP_ASIDE)
    assert log.text.count("runs on padded rows") == (family in STEP_ASIDE)
    if checkpointing != "reentrant":
        check_greedy(policy, built_in_engine(policy, 256))


@pytest.mark.parametrize("family", families.TEXT)
def test_checkpointing_keeps_less_for_backward(family):
    def bytes_kept(checkpointing):
        set_gradient_checkpointing(policy.model, *CHECKPOINTING[checkpointing])
        train_without_dropout(policy.model)
        kept = {}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            hidden = policy.hidden_states(**inputs)
        assert hidden.requires_grad
        return sum(kept.values())

    policy, inputs = build_policy(tiny.model(family), VOCAB_SIZE), collate(tiny.uneven_samples(), None, DEVICE)
    assert max(bytes_kept("on"), bytes_kept("reentrant")) < bytes_kept("off") / 3


def test_a_model_whose_layers_leak_between_branches_is_caught():
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    assert not check_scores(model).uses_tree


def test_a_head_that_we_cannot_reproduce_is_refused():
    model = tiny.model()
    model.register_forward_hook(lambda module, inputs, output: setattr(output, "logits", output.logits.square()))
    with pytest.raises(UserError, match="not its output layer's"):
        build_policy(model, VOCAB_SIZE)


@pytest.mark.parametrize("lora", [True, False])
def test_no_logits_are_kept_for_backward(lora):
    policy = build_policy(tiny.model(lora=lora), VOCAB_SIZE)
    inputs, shapes = collate(tiny.uneven_samples(), None, DEVICE), []
    values = policy(**inputs).values
    seen, nodes = set(), [values.grad_fn]
    while nodes:
        node = nodes.pop()
        raw = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
        held = [saved.data for saved in raw if isinstance(getattr(saved, "data", None), torch.Tensor)]
        shapes += [tensor.shape for tensor in held]
        following = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= following
        nodes += following
    assert shapes
    assert not [shape for shape in shapes if VOCAB_SIZE in shape]


def test_attention_cost_follows_the_tree():
    def operations(groups):
        generator = torch.Generator().manual_seed(0)
        prompts = [tiny.random_ids(300, generator) for _ in range(groups)]
        tree = PrefixTree.build([prompt + tiny.random_ids(50, generator) for prompt in prompts for _ in range(8)])
        states = torch.zeros(1, 1, len(tree.token_ids), 8, device=DEVICE)
        with FlopCounterMode(display=False) as counter:
            TreeAttention(tree, DEVICE, DEVICE.type == "cpu")(states, states, states, attention_kernels.Terms(1.0))
        return counter.get_total_flops()

    assert 0 < operations(40) < 12 * operations(4)


def test_a_recurrent_layer_reads_a_shared_prompt_once_and_little_padding():
    model, generator, read = tiny.model("qwen3_5_text"), torch.Generator().manual_seed(0), []
    policy, prompts = build_policy(model, VOCAB_SIZE), [tiny.random_ids(200, generator) for _ in range(2)]
    tree = PrefixTree.build([one + tiny.random_ids(n, generator) for one in prompts for n in (300, *[10] * 7)])
    projection = model.model.layers[0].linear_attn.in_proj_qkv
    projection.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[:2].numel()))
    policy.hidden_states(tree=tree, read_at=torch.tensor([0], device=DEVICE))
    assert sum(read) == 2 * (200 + 300 + 7 * 10)


def requests():
    """Groups of uneven size, not in order, with prompts of 1 to 150 tokens and limits on both sides of a burst."""
    generator = torch.Generator().manual_seed(1)
    prompts = [tuple(tiny.random_ids(length, generator)) for length in (9, 1, 150, 20)]
    prompts.append(prompts[0][:4])
    plan = [(0, 40), (1, 40), (0, 3), (2, 40), (3, 17), (0, 40), (4, 1), (2, 40), (0, 40), (3, 40)]
    return [GenerationRequest(prompts[prompt], limit, seed) for seed, (prompt, limit) in enumerate(plan)]


def sample(policy, engine, params, batch=None):
    engine.load_weights(merged_weights(language_model(policy.model)))
    return engine.generate(batch or requests(), params)


def check_greedy(policy, engine):
    generations = sample(policy, engine, SamplingParams(top_k=1, stop_ids=frozenset({0})))
    for request, generation in zip(requests(), generations, strict=True):
        prompt = torch.tensor([request.prompt_ids], device=DEVICE)
        expected = policy.model.eval().generate(
            input_ids=prompt, max_new_tokens=request.max_new_tokens, do_sample=False
        )
        assert generation.token_ids == expected[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("max_rows", [256, 3])
@pytest.mark.parametrize(("family", "lora"), [("llama", True), ("llama", False), ("qwen3_5_text", True)])
def test_greedy_tokens_equal_generate(family, lora, max_rows):
    policy = build_policy(tiny.model(family, lora=lora, tie_word_embeddings=False), VOCAB_SIZE)
    check_greedy(policy, TreeEngine(policy, max_rows))


def test_rows_that_share_no_prompt_decode_alike_beside_those_that_do():
    policy = build_policy(tiny.model("gemma3_text", tie_word_embeddings=False), VOCAB_SIZE)
    batch = [requests()[index] for index in (3, 4, 6, 0, 5, 1)]  # the pair joins while a lone row is decoding
    fast, plain = (
        sample(policy, engine(policy, 3), SamplingParams(), batch) for engine in (TreeEngine, GenerateEngine)
    )
    assert [one.token_ids for one in fast] == [one.token_ids for one in plain]


def test_a_model_too_large_to_copy_decodes_alike(monkeypatch):
    monkeypatch.setattr(onednn, "MAX_COPY_BYTES", 0)
    policy = build_policy(tiny.model(lora=True), VOCAB_SIZE)
    check_greedy(policy, TreeEngine(policy))


@pytest.mark.parametrize("filters", [{}, {"top_k": 5}, {"top_p": 0.8, "min_p": 0.05}])
@pytest.mark.parametrize("max_rows", [256, 4])
def test_samples_equal_the_plain_engines_and_log_probs_are_unfiltered(filters, max_rows):
    model = tiny.model(lora=True, vocab_size=VOCAB_SIZE + 61)
    model.generation_config.repetition_penalty = 5.0  # a checkpoint's own settings must not act
    policy = build_policy(model, VOCAB_SIZE)
    params = SamplingParams(TEMPERATURE, stop_ids=frozenset(range(0, VOCAB_SIZE, 20)), **filters)
    fast, plain = (sample(policy, engine(policy, max_rows), params) for engine in (TreeEngine, GenerateEngine))
    assert {generation.finish_reason for generation in fast} == {"stop", "length"}
    for request, ours, theirs in zip(requests(), fast, plain, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
        row = tiny.GRPOSample([], prompt_token_ids=list(request.prompt_ids), response_token_ids=ours.token_ids)
        expected = dense_logprobs(model, [row])[range(len(ours.token_ids)), ours.token_ids].tolist()
        assert_same(ours.logprobs, expected)
        assert_same(theirs.logprobs, expected)


def test_a_request_does_not_depend_on_its_neighbours():
    policy = build_policy(tiny.model(), VOCAB_SIZE)
    together = sample(policy, TreeEngine(policy), SamplingParams())
    alone = [sample(policy, TreeEngine(policy), SamplingParams(), [request])[0] for request in requests()]
    assert [one.token_ids for one in alone] == [one.token_ids for one in together]
    assert together[0].token_ids != together[5].token_ids


def test_sampling_leaves_bf16_weights_as_they_were():
    model = tiny.model(lora=True).to(torch.bfloat16)
    policy, before = build_policy(model, VOCAB_SIZE), {name: w.clone() for name, w in model.state_dict().items()}
    sample(policy, TreeEngine(policy), SamplingParams())
    assert_same(dict(model.state_dict()), before, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_huge_attention_scores_are_not_rounded(dtype):
    """As in Qwen2, biases add thousands to every score, which softmax ignores only if they are held in fp32."""
    model = tiny.model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e30}, num_hidden_layers=1).to(
        dtype
    )
    layer = model.model.layers[0].self_attn
    for projection in (layer.q_proj, layer.k_proj):
        projection.weight.data[3::4], projection.bias.data[3::4] = 0, 128
    policy = build_policy(model, VOCAB_SIZE)
    generations = sample(policy, TreeEngine(policy), SamplingParams(TEMPERATURE))
    rows = [
        tiny.GRPOSample([], prompt_token_ids=list(request.prompt_ids), response_token_ids=generation.token_ids)
        for request, generation in zip(requests(), generations, strict=True)
    ]
    inputs = collate(rows, None, DEVICE)
    sampled = torch.tensor([logprob for generation in generations for logprob in generation.logprobs], device=DEVICE)
    trained = policy(**inputs, temperature=TEMPERATURE).logprobs
    expected = dense_logprobs(model.float(), rows).gather(1, inputs["targets"][:, None])[:, 0]
    assert policy.uses_tree
    assert (sampled - expected).abs().mean() < 0.05
    assert (trained - expected).abs().mean() < 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_merging_keeps_updates_below_the_types_spacing(dtype):
    layer = tiny.model(lora=True, hidden_size=256).to(dtype).get_base_model().model.layers[0].self_attn.q_proj
    spacing = torch.finfo(dtype).eps
    layer.weight.data.fill_(-1.5)
    layer.lora_A["default"].weight.data.fill_(1 / 8)  # rank 4 and a scaling of 2 make the update equal to B
    for update in (0, spacing / 8, -spacing / 8):
        layer.lora_B["default"].weight.data.fill_(update)
        change = dict(merged_weights(layer))["weight"].double() + 1.5
        assert change.abs().max() <= spacing
        assert change.mean().item() == pytest.approx(update, rel=0.1)


@pytest.mark.parametrize("is_prepacked", [False, True])
def test_the_trainer_sees_an_update_below_bf16s_spacing(is_prepacked):
    model = tiny.model(lora=True, hidden_size=256).to(torch.bfloat16)
    build_policy(model, VOCAB_SIZE)
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    layer.lora_B["default"].weight.data *= 2**-8
    inputs = torch.randn(512, 256, device=DEVICE).bfloat16()
    update = inputs.float() @ layer.get_delta_weight("default").float().T
    with onednn.prepacked(model) if is_prepacked else nullcontext():
        change = layer(inputs).float() - layer.base_layer(inputs).float()
    assert ((change * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.05)
