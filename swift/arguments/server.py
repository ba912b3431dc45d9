"""The flags of `swift rollout` and `swift deploy`."""

from dataclasses import dataclass, fields
from importlib.util import find_spec
from typing import Any

from swift.arguments.base import CheckedFlags, IdleRule, TakesAnyFlag
from swift.arguments.engine_flags import API_KEY_VARIABLE, DEFAULT_PORT, VllmFlags
from swift.arguments.idle import always_idle
from swift.arguments.trainer_flags import FAST_KERNELS_HELP
from swift.utils.errors import UserError
from swift.utils.flags import flag


@dataclass(kw_only=True)
class ServerFlags:
    """The server."""

    model: str = flag(None, "The model to serve: a hub id or a folder. Required.")
    model_revision: str | None = flag(None, "Its branch, tag or commit on the hub.")
    trust_remote_code: bool = flag(False, "Run the Python files that come with the model.")
    config_overrides: dict[str, Any] | None = flag(None, "JSON of values that replace those in its config.json.")
    use_hf: bool | None = flag(None, "false makes the id mean ModelScope.")
    torch_dtype: str | None = flag(None, "Default: as in training.", choices=("bfloat16", "float16", "float32"))
    host: str = flag("127.0.0.1", f"The address to listen on. Any but loopback needs {API_KEY_VARIABLE}.")
    port: int = flag(DEFAULT_PORT, "The port. 0 takes a free one, which the log names.", at_least=0, at_most=65535)
    infer_backend: str | None = flag(
        None,
        "vLLM, or the built-in sampler (transformers, pt). Default: vLLM if it is installed.",
        choices=("vllm", "transformers", "pt"),
    )
    fast_kernels: bool = flag(True, FAST_KERNELS_HELP)
    vllm_data_parallel_size: int = flag(1, "Copies of the model, each in a process and on GPUs of its own.", at_least=1)
    vllm_max_lora_rank: int = flag(16, "The highest rank that --vllm_enable_lora takes.", at_least=1, at_most=512)
    max_logprobs: int = flag(256, "The highest --gkd_logits_topk that it answers as a teacher.", at_least=1)


@dataclass(kw_only=True)
class NeedlessServerFlags:
    """Accepted with a line in the log, because there is nothing to switch."""

    model_type: str | None = flag(None, "The architecture is read from the checkpoint.")
    template: str | None = flag(None, "The server takes token ids.")
    served_model_name: str | None = flag(None, "The server has one model, which is not asked for by name.")
    vllm_use_async_engine: bool | None = flag(None, "Each request is a whole batch.")


@dataclass(kw_only=True)
class RolloutArguments(CheckedFlags, ServerFlags, VllmFlags, NeedlessServerFlags, metaclass=TakesAnyFlag):
    """The flags of `swift rollout` and `swift deploy`, as keywords."""

    idle_rules = (
        *always_idle(NeedlessServerFlags),
        IdleRule(
            " ".join(item.name for item in fields(VllmFlags) if item.name != "vllm_max_model_len") + " *_lora_rank",
            lambda args: args.infer_backend != "vllm",
            "The built-in sampler is serving.",
        ),
        IdleRule("fast_kernels", lambda args: args.infer_backend == "vllm", "vLLM has --vllm_enforce_eager."),
        IdleRule("vllm_max_lora_rank", lambda args: not args.vllm_enable_lora, "--vllm_enable_lora is false."),
    )

    def _resolve(self) -> None:
        if not self.model:
            raise UserError("--model is required: a hub id or a folder.")
        self._default(infer_backend="vllm" if find_spec("vllm") else "transformers")
