"""Models that are consulted and never trained: the reference and the teacher."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from peft import PeftModel

from swift.model.adapters import is_untrained, language_model, switched_adapter
from swift.model.capabilities import select_compiled_layers, select_fast_paths
from swift.model.head import Head
from swift.model.loading import ModelSource, check_same_vocabulary, end_of_sequence_ids, get_vocab_size, tokenizer_of
from swift.model.memory import estimate_token_bytes
from swift.model.policy import Policy
from swift.model.probe import probe
from swift.template import Template
from swift.trainers.spreading import obtain_for, shard_frozen
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

if TYPE_CHECKING:
    from swift.rlhf_trainers.base import SampleTrainer
    from swift.rlhf_trainers.setup import RLHFSetup

MAX_VOCAB_PADDING = 1024  # sizes of one family differ by less: Qwen2.5's by 128


@dataclass
class Advisor:
    """A model of its own, or the trained one as `switch` makes it."""

    policy: Policy
    description: str
    switch: Callable[[], AbstractContextManager[None]] = nullcontext
    is_separate: bool = False
    is_offloaded: bool = False
    token_bytes: int = 0  # of a separate model's activations

    def __post_init__(self) -> None:
        self._device = self.policy.device
        self._rest()

    @contextmanager
    def consulted(self) -> Iterator[Policy]:
        try:
            if self.is_offloaded:
                self.policy.to(self._device)
            with torch.no_grad(), self.switch():
                yield self.policy
        finally:
            self._rest()

    def lasting_head(self) -> Head:
        """One that can be used outside `consulted`, within the student's pass."""
        weights = self.policy.weights
        if self.is_separate:
            projection = language_model(weights.outline).get_output_embeddings()
            return replace(self.policy.head, projection=weights.whole(projection))
        if self.switch is nullcontext:
            return self.policy.head
        with self.consulted() as policy:
            size = language_model(weights.outline).get_input_embeddings().weight.shape[1]
            return policy(policy.head.frozen, like_D=torch.empty(size, dtype=policy.dtype, device=policy.device))

    def _rest(self) -> None:
        if self.is_offloaded:
            self.policy.to("cpu")
            self.policy.head.projection.to(self._device)


def own_advisor(policy: Policy, adapter_name: str | None, role: str) -> Advisor:
    """The trained model with another adapter or none, which takes no second copy of the weights."""
    if not isinstance(model := policy.model, PeftModel):
        raise UserError(f"The {role} is the model that is being trained in full. Pass a copy.")
    switch = partial(switched_adapter, model, adapter_name, then=model.active_adapter)
    description = f"the base model with {f'the {role} adapter' if adapter_name else 'no adapter'}"
    return build_switched_advisor(policy, description, switch)


def build_switched_advisor(
    policy: Policy, description: str, switch: Callable[[], AbstractContextManager[None]]
) -> Advisor:
    if policy.traits.fast_paths.is_enabled:
        with switch():
            select_compiled_layers(policy, with_gradient=False, variant=description)
    return Advisor(policy, description, switch)


def separate_advisor(
    source: ModelSource, trainer: "SampleTrainer", is_teacher: bool = False, offloads: bool = False
) -> Advisor:
    args, device = trainer.args, trainer.device
    is_sharded = args.shards_teacher if is_teacher else args.shards_weights
    policy = Policy(obtain_for(source, is_sharded, trainer.world, device), trainer.policy.head.vocab_size)
    policy.requires_grad_(False)
    if is_sharded:
        shard_frozen(policy, args, device, args.teacher_deepspeed if is_teacher else None)
    probe(policy, args.share_prefixes, trainer.image_examples)
    select_fast_paths(policy, args.fast_kernels)
    select_compiled_layers(policy, with_gradient=False)
    is_offloaded = offloads and not is_sharded
    token_bytes = estimate_token_bytes(language_model(policy.weights.outline), policy.dtype.itemsize).inference
    description = str(source.name_or_path) or "another model"
    return Advisor(policy, description, is_separate=True, is_offloaded=is_offloaded, token_bytes=token_bytes)


def local_teacher(trainer: "RLHFSetup", source: ModelSource | None, adapter_name: str | None) -> Advisor:
    policy = trainer.policy
    if source is policy.model:
        teacher = own_advisor(policy, adapter_name, "teacher")
        if not (adapter_name or trainer.has_teacher_views) and is_untrained(policy.weights):
            get_logger().warning(
                "The teacher and the new student are the same model, and no row has a teacher_prompt, so the teacher "
                "has nothing to teach. It only holds the student near where it started."
            )
    elif adapter_name:
        raise UserError("teacher_adapter_name names an adapter of the trained model. Pass that as teacher_model too.")
    elif source is None:
        teacher = Advisor(policy, "the model itself, reading teacher_prompt")
    else:
        teacher = separate_advisor(source, trainer, is_teacher=True, offloads=trainer.args.offload_teacher_model)
    get_logger().info("The teacher is %s.", teacher.description)
    return teacher


def check_advisor(source: ModelSource | None, role: str, template: Template, model: ModelSource) -> set[int]:
    """Check that it can read the token ids of `model`, and return its EOS ids."""
    if source is None:
        return set()
    check_is_model(source)
    vocab_size = get_vocab_size(source.config)
    model_vocab_size = get_vocab_size(model.config)
    eos_ids = end_of_sequence_ids(source)
    try:
        tokenizer = tokenizer_of(source)
    except UserError:
        if vocab_size > model_vocab_size + MAX_VOCAB_PADDING:
            raise UserError(
                f"The {role} has a vocabulary of {vocab_size} tokens and the trained model one of {model_vocab_size}. "
                f"If they share token ids, save the {role}'s tokenizer in its directory so that they can be compared."
            ) from None
        get_logger().warning("The %s has no tokenizer beside it, so only its vocabulary's size is checked.", role)
    else:
        check_same_vocabulary(template.tokenizer, tokenizer, role)
        eos_ids |= {tokenizer.eos_token_id} - {None}
    if vocab_size < (needed_size := min(len(template.tokenizer), model_vocab_size)):
        raise UserError(
            f"The {role} {source.name_or_path} has embeddings for {vocab_size} tokens, but the trained model uses "
            f"{needed_size}. Choose a {role} that has the added tokens too."
        )
    return eos_ids


def check_is_model(source: object) -> None:
    if not isinstance(source, ModelSource):
        raise UserError(f"Expected a model, but got {source!r}. Load one with get_model_processor.")
