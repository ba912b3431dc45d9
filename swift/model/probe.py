"""Start-up checks that the fast paths give this model's own numbers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from swift.kernels.attention import AttentionShape, Terms
from swift.model.adapters import language_model
from swift.model.attention import TREE_ATTENTION, TreeAttention, UnsupportedAttentionError
from swift.model.capabilities import select_fast_paths
from swift.model.head import Head
from swift.model.policy import Policy
from swift.model.recurrent import take_over_mixers
from swift.model.vision import Vision
from swift.rl_core.pictures import Example, by_key, keyed
from swift.rl_core.tree import PrefixTree
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

MAX_ROUNDED_SCORE = 64.0
_TREE_LAYERS = {"full_attention", "sliding_attention"}
_LOGIT_SCALES = ("logit_scale", "lm_head_multiplier", "logits_scaling")


def usable_vocab_size(tokenizer: PreTrainedTokenizerBase, config: Any) -> int:
    """The ids that both the tokenizer and the model have."""
    return min(max(tokenizer.get_vocab().values()) + 1, config.get_text_config().vocab_size)


def build_policy(
    model: nn.Module,
    vocab_size: int,
    share_prefixes: bool = True,
    examples: Sequence[Example] = (),
    fast_kernels: bool = True,
) -> Policy:
    policy = Policy(model, vocab_size)
    probe(policy, share_prefixes, examples)
    select_fast_paths(policy, fast_kernels)
    return policy


@torch.no_grad()
def probe(policy: Policy, share_prefixes: bool, examples: Sequence[Example]) -> None:
    """Finds the policy's traits. It goes on the prefix tree if that gives the stock model's hidden states.

    `examples` are prompts with images, for a model that will be given some.
    """
    policy(partial(_probe, policy, share_prefixes, examples))


class _Trial:
    """Some sequences, and the stock model's hidden states for each on its own."""

    def __init__(self, policy: Policy, rows: Tensor, hidden: Tensor, examples: Sequence[Example]) -> None:
        self._policy, self._pictures = policy, by_key([example.pictures for example in examples])
        self.tree = PrefixTree.build([*rows.tolist(), *(keyed(one.token_ids, one.pictures) for one in examples)])
        backbone = language_model(policy.model).base_model
        outputs = (backbone(**one.model_inputs.to(policy.device), use_cache=False) for one in examples)
        self._expected = [*hidden, *(output.last_hidden_state[0] for output in outputs)]

    def passes(self, **options: Any) -> bool:
        read_at = torch.as_tensor(np.concatenate(self.tree.paths), device=self._policy.device)
        hidden = self._policy.hidden_states(tree=self.tree, read_at=read_at, pictures=self._pictures, **options)
        pairs = zip(hidden.split(list(map(len, self._expected))), self._expected, strict=True)
        return all(_relative_error(*pair) < _tolerance(hidden.dtype) for pair in pairs)


def _probe(policy: Policy, share_prefixes: bool, examples: Sequence[Example]) -> None:
    model, traits = language_model(policy.model), policy.traits
    rows = torch.randint(traits.head.vocab_size, (3, 8), generator=torch.Generator().manual_seed(0))
    rows[1, :4] = rows[0, :4]
    rows = rows.masked_fill(rows == getattr(model.config, "image_token_id", -1), 0).to(policy.device)
    hidden = model.base_model(input_ids=rows, use_cache=False).last_hidden_state
    logits = policy.model(input_ids=rows, use_cache=False).logits
    traits.head = _matching_head(model, hidden, logits, traits.head.vocab_size)
    trial = _trial_with_images(policy, rows, hidden, examples) if examples else _Trial(policy, rows, hidden, ())
    if obstacle := _switch_to_tree(policy, trial) if share_prefixes else "--share_prefixes is false":
        get_logger().info("%s runs on padded rows, with no sharing: %s.", type(model).__name__, obstacle)


def _trial_with_images(policy: Policy, rows: Tensor, hidden: Tensor, examples: Sequence[Example]) -> _Trial:
    model = language_model(policy.model)
    refusal = f"{model.name_or_path} cannot be given these rows' images"
    if not hasattr(model.base_model, "get_image_features"):
        raise UserError(f"{refusal}: it has no vision tower.")
    policy.traits.vision = Vision(model, examples[0].pictures, policy.weights.is_sharded)
    try:
        trial = _Trial(policy, rows, hidden, examples)
        if trial.passes():
            return trial
    except (ValueError, TypeError) as error:
        raise UserError(f"{refusal}. A teacher or reference must read them as the model does. {error}") from error
    raise UserError(f"{refusal}: its vision tower gives other results when it is run apart.")


def _matching_head(model: PreTrainedModel, hidden: Tensor, logits: Tensor, vocab_size: int) -> Head:
    if logits.shape[-1] < vocab_size:
        raise UserError(
            f"{model.name_or_path} has {logits.shape[-1]} outputs, but {vocab_size} token ids are in use. "
            "Choose models that share a tokenizer."
        )
    config = model.config.get_text_config()
    # Under one and the same name, some families multiply and others divide.
    scales = [
        scale for name in _LOGIT_SCALES if (factor := getattr(config, name, None)) for scale in (factor, 1 / factor)
    ]
    soft_cap = getattr(config, "final_logit_softcapping", None)
    heads = [Head(model.get_output_embeddings(), vocab_size, scale, soft_cap) for scale in [1.0, *scales]]
    errors = [_relative_error(head.logits(hidden), logits[..., :vocab_size]) for head in heads]
    if not min(errors) < _tolerance(hidden.dtype):
        raise UserError(
            f"The logits of {type(model).__name__} are not its output layer's, scaled or soft-capped, so it cannot be "
            "trained. If they overflow in float16, use --torch_dtype bfloat16 or float32."
        )
    return replace(heads[errors.index(min(errors))], projection=nn.Identity())


def _switch_to_tree(policy: Policy, trial: _Trial) -> str | None:
    """Gives the model tree attention, or leaves it as it is and returns the reason."""
    decoder, traits = language_model(policy.model).get_decoder(), policy.traits
    layer_types = getattr(decoder.config, "layer_types", None) or ()
    if others := [kind for kind in layer_types if kind not in _TREE_LAYERS]:
        # A recurrent layer is called once for each stem, and ZeRO-3 needs as many calls in every process.
        if policy.weights.is_sharded:
            return f"it is sharded, and has {others[0]} layers"
        if not take_over_mixers(decoder) == len(others) < len(layer_types):
            return f"it has {', '.join(sorted(set(others)))} layers"
    if not (decoder.is_backend_compatible() or others):  # hybrids do not declare it, so the trial decides
        return "its attention cannot be replaced"
    stock, tree_attention = decoder.config._attn_implementation, TreeAttention(trial.tree, policy.device)
    largest_scores, shapes = [], {}

    def attend(query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        scores = query.float().reshape(1, key.shape[1], -1, key.shape[3]) @ key.float().mT
        largest_scores.append(float(scores.abs().max()) * terms.scale)
        sizes = (query.shape[1], key.shape[1], key.shape[3], value.shape[3])
        shapes[terms.layer_index] = AttentionShape(*sizes, *terms[:3], has_sinks=terms.sinks is not None)
        return tree_attention(query, key, value, terms)

    needs_eager = not decoder._supports_sdpa or stock.endswith("eager")
    decoder.set_attn_implementation(TREE_ATTENTION["eager" if needs_eager else "sdpa"])
    traits.uses_tree, traits.is_recurrent = True, bool(others)
    try:
        obstacle = None if trial.passes(attend=attend) else "the tree gave other hidden states"
    except UnsupportedAttentionError as error:
        obstacle = f"its attention has a {error} term"
    except (AttributeError, TypeError) as error:
        if not others:
            raise
        obstacle = f"its recurrent layers use their cache in another way ({error})"
    # The probe is shorter than any real window, so a window that lives only in the stock mask would pass it.
    has_window = "sliding_attention" in layer_types if layer_types else getattr(decoder.config, "sliding_window", None)
    if not obstacle and has_window and not any(tree_attention.masks_by_window):
        obstacle = "it does not tell attention its window"
    if obstacle:
        decoder.set_attn_implementation(stock)
        traits.uses_tree = traits.is_recurrent = False
        return obstacle
    traits.attention_shapes = shapes if len(shapes) == len(largest_scores) else {}
    if policy.device.type == "cpu":
        # Some families, Qwen2 for one, have scores in the thousands, where bf16 rounds away their differences.
        traits.rounds_scores = policy.dtype == torch.float32 or max(largest_scores) < MAX_ROUNDED_SCORE
    return None


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def _tolerance(dtype: torch.dtype) -> float:
    # Well above rounding, which adds up over the layers, and well below what a leak between branches does.
    return 5e-3 if dtype == torch.float32 else 0.1
