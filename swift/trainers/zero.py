"""DeepSpeed's ZeRO stages 1 to 3. It keeps the fp32 weights and does the step; the flags decide the recipe."""

import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from swift.arguments import TrainerConfig
from swift.arguments.parallel_flags import without_auto, zero_stage
from swift.model.adapters import cast_adapters, language_model
from swift.model.policy import Policy
from swift.model.weights import ShardedWeights, repeated_layers, set_data
from swift.parallel.world import World
from swift.trainers.backend import Backend
from swift.trainers.optimizer import build_optimizer
from swift.utils.errors import UserError

SHARDS_TAG = "deepspeed"
BUCKET_VALUES = 2 * 10**8
_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


# DeepSpeed's own calls, of which torch would otherwise warn at every step.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)


class ZeroWeights(ShardedWeights):
    supports_compilation = False  # a compiled backward would hold on to the gathered weights
    release: Callable[[], None]  # all that DeepSpeed has gathered or is fetching ahead

    def _gather(self, shard: Any, dtype: torch.dtype) -> Tensor:
        if shard.ds_status == deepspeed.zero.ZeroParamStatus.INFLIGHT:
            self.release()
        with deepspeed.zero.GatheredParameters(shard):
            return shard.detach().to(self.device, dtype, copy=True)

    def _scatter(self, shard: Any, value: Tensor) -> None:
        with deepspeed.zero.GatheredParameters(shard, modifier_rank=0):
            shard.detach().copy_(value)


def shard_frozen(policy: Policy, given: Mapping[str, Any], device: torch.device) -> None:
    config = _config(given, policy)
    config["zero_optimization"].pop("offload_optimizer", None)
    _allocate(policy)
    _start(policy, config, device)


class Zero(Backend):
    def __init__(
        self, policy: Policy, args: TrainerConfig, world: World, device: torch.device, is_format1_run: bool
    ) -> None:
        super().__init__(policy, args, world)
        config: dict[str, Any] = _config(args.deepspeed or {}, policy) | {"gradient_clipping": args.max_grad_norm}
        # A run of format 1 summed gradients in the model's type, and its stage 1 shards have another layout.
        if not is_format1_run:
            config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
        cast_adapters(policy.model, policy.dtype)
        _allocate(policy)
        self._trained = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
        self.optimizer = build_optimizer(list(self._trained.values()), args, self._is_lora)  # while they have shapes
        self.module = self._engine = _start(policy, config, device, self.optimizer)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self._world.size)  # DeepSpeed takes the mean over processes

    def step(self) -> float:
        self._engine.step()
        return math.inf if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())

    def exact_weights(self) -> dict[str, Tensor]:
        return {name: deepspeed.utils.safe_get_full_fp32_param(weight) for name, weight in self._trained.items()}

    def save_optimizer(self, folder: Path) -> None:
        self._engine.save_checkpoint(folder, SHARDS_TAG, save_latest=False, exclude_frozen_parameters=True)

    def load(self, folder: Path) -> None:
        self._engine.load_checkpoint(folder, SHARDS_TAG, load_module_strict=False)


def _config(given: Mapping[str, Any], policy: Policy) -> dict[str, Any]:
    config = without_auto(given)
    for name in ("optimizer", "scheduler", "train_batch_size"):  # checked against the flags, which take their place
        config.pop(name, None)
    for name, dtype in _PRECISIONS.items():
        is_used = policy.dtype == dtype
        if config.setdefault(name, {}).setdefault("enabled", is_used) != is_used:
            raise UserError(f'DeepSpeed\'s JSON disagrees with --torch_dtype, {policy.dtype}. Make its {name} "auto".')
    config["fp16"].setdefault("initial_scale_power", 10)
    config["fp16"].setdefault("hysteresis", 1)
    bucket = min(BUCKET_VALUES, max(1, sum(w.numel() for w in policy.parameters() if w.requires_grad)))
    defaults = {"reduce_bucket_size": bucket, "allgather_bucket_size": BUCKET_VALUES}
    if zero_stage(config) == 3:  # norms and biases stay gathered, and the bucket is held for good
        hidden_size = language_model(policy.model).config.get_text_config().hidden_size
        defaults |= {"stage3_param_persistence_threshold": 10 * hidden_size, "reduce_bucket_size": hidden_size**2}
    if zero_stage(config) == 1:  # its one reduction comes after the last backward pass, with nothing to overlap
        config["zero_optimization"]["overlap_comm"] = False
    return config | {
        "zero_optimization": defaults | config["zero_optimization"],
        # A step has as many passes as its tokens need, and ends when we say so.
        "managed_gradient_accumulation": False,
        "gradient_accumulation_steps": 1,
        "train_micro_batch_size_per_gpu": 1,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on a CPU too, and needs no compiler
    }


def _allocate(policy: Policy) -> None:
    """DeepSpeed broadcasts into tensors that exist. Until it does, their pages take no memory."""
    for weight in policy.parameters():
        if weight.is_meta:
            set_data(weight, torch.empty_like(weight, device="cpu"))


def _start(policy: Policy, config: dict[str, Any], device: torch.device, optimizer: Any = None) -> Any:
    try:
        if zero_stage(config) == 3:
            _partition(policy, config, device)
        engine = deepspeed.initialize(model=policy, optimizer=optimizer, config=config)[0]
    except ValueError as error:
        raise UserError(f"DeepSpeed did not start. Check its JSON and --torch_dtype. {error}") from error
    if isinstance(weights := policy.weights, ZeroWeights):
        weights.release = engine.optimizer.empty_partition_cache
        policy.register_forward_hook(lambda *_: None if torch.is_grad_enabled() else weights.release())
        # The head is gathered once a pass. Its own hooks would do so for each chunk, and processes differ in those.
        for module in policy.head.projection.modules():
            module._forward_pre_hooks.clear()
            module._forward_hooks.clear()
        for weight in policy.head.projection.parameters():
            deepspeed.zero.register_external_parameter(policy, weight)
    return engine


def _partition(policy: Policy, config: dict[str, Any], device: torch.device) -> None:
    model = policy.model
    policy.weights = weights = ZeroWeights(model, device, policy.dtype)
    for layer in repeated_layers(model):  # gathered whole, whichever adapters and experts then run
        deepspeed.utils.set_z3_leaf_module(layer, True)
        layer.register_forward_pre_hook(_with_input_gradient)
    deepspeed.zero.Init(module=policy, config_dict_or_path=config, dtype=policy.dtype)
    weights.follow(model)


def _with_input_gradient(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """DeepSpeed reduces a leaf's gradients once its input has one. If that needs none, it does so before they exist."""
    is_lacking = torch.is_grad_enabled() and inputs and not inputs[0].requires_grad
    return (inputs[0].detach().requires_grad_(), *inputs[1:]) if is_lacking else inputs
