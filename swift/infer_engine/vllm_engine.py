"""vLLM in this process, behind the engine protocol. Token ids go in and come out."""

import json
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from importlib import import_module
from itertools import chain, count
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from packaging.version import Version
from safetensors.torch import save_file
from torch import Tensor

from swift.arguments.engine_flags import VllmFlags
from swift.infer_engine.buckets import BUCKET_BYTES
from swift.infer_engine.cancellation import raise_if_cancelled
from swift.infer_engine.protocol import EngineInfo
from swift.infer_engine.top_logprobs import as_scores
from swift.infer_engine.vllm_weights import WorkerExtension, get_unquantized_options, is_exported_dequantized
from swift.model.export import architecture_checksum, in_checkpoint_form, is_adapter_weight
from swift.model.loading import skeleton
from swift.model.origin import Origin, load_config, sees_images
from swift.rl_core.packing import group_indices, in_order
from swift.rl_core.requests import Generation, GenerationRequest, SamplingParams, ScoreRequest, Scores
from swift.utils.errors import UserError
from swift.utils.hub import loadable_name
from swift.utils.images import open_image
from swift.utils.logger import get_logger

OLDEST, NEWEST = Version("0.32"), Version("0.36")
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM takes no others
MAX_BIASED_IDS = 1024  # vLLM's limit
ADVANCE_SECONDS = 0.1  # of decoding between two looks for new turns
FIT_TO_MEMORY = -1  # as max_model_len: the model's context, or as much of it as the KV cache can hold
NO_VIDEO = {"video": 0, "audio": 0}  # or vLLM would set memory aside for them
_RELIED_ON = {
    "worker_extension_cls",
    "model",
    "logprobs_mode",
    "generation_config",
    "enable_lora",
    "max_model_len",
    "tensor_parallel_size",
}


def import_vllm() -> Any:
    # With its core in this process, vLLM takes weights as they are, with no copy and no child to leave behind.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_MAX_STOP_STRINGS", "128")  # from 4
    try:
        vllm = import_module("vllm")
    except Exception as error:  # a build for another CUDA or torch fails in many ways
        raise UserError(
            f"vLLM cannot be imported ({error}). Install swift-rlhf[vllm], or sample without it."
        ) from error
    # At each sync it would warn of the layers that have no weights of their own. The probe is what checks a sync.
    logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(_is_not_about_weightless_layers)
    release = Version(".".join(vllm.__version__.split(".")[:2]))
    if release < OLDEST:
        raise UserError(f"vLLM {vllm.__version__} is too old. Install {OLDEST} to {NEWEST}.")
    if release > NEWEST:
        get_logger().warning("vLLM %s is newer than %s, the last that has been checked.", vllm.__version__, NEWEST)
    return vllm


def _is_not_about_weightless_layers(record: logging.LogRecord) -> bool:
    return not re.match(r"(\w*RotaryEmbedding|ParallelLMHead|OAIAttention): Failed to load", record.getMessage())


def check_engine_kwargs(flags: VllmFlags) -> None:
    if clashes := sorted(_RELIED_ON.intersection(flags.vllm_engine_kwargs or ())):
        raise UserError(f"--vllm_engine_kwargs must not set {clashes[0]}. Use its own flag, if it has one.")


def _as_input(request: GenerationRequest) -> dict[str, Any]:
    if not (prompt := request.image_prompt):
        return {"prompt_token_ids": list(request.prompt_ids)}
    return {
        "prompt_token_ids": list(prompt.token_ids),
        "multi_modal_data": {"image": [open_image(file, prompt.max_pixels) for file in prompt.files]},
        "mm_processor_kwargs": {"size": dict(prompt.size)} if prompt.size else {},
    }


_Method = TypeVar("_Method", bound=Callable[..., Any])


def _on_engine_stream(method: _Method) -> _Method:
    """vLLM keeps the CUDA stream of the thread that built it, and each other thread starts on the default stream."""

    @wraps(method)
    def run(self: "VllmEngine", *arguments: Any, **options: Any) -> Any:
        if self._stream is None or (caller := torch.cuda.current_stream(self._stream.device)) == self._stream:
            return method(self, *arguments, **options)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                return method(self, *arguments, **options)
        finally:
            caller.wait_stream(self._stream)

    return cast(_Method, run)


class VllmEngine:
    def __init__(
        self,
        origin: Origin,
        config: Any,
        vocab_size: int,
        flags: VllmFlags,
        *,
        lora_rank: int | None = None,
        sleep_level: int = 0,
        takes_weights: bool = False,
        **options: Any,
    ) -> None:
        """`options` are `vllm.LLM`'s, as defaults under the flags. With `takes_weights`, `load_weights` comes first."""
        self._vllm, self._skeleton, self._vocab_size = import_vllm(), skeleton(config), vocab_size
        name = loadable_name(origin.name, "model", origin.revision)
        max_lora_rank = next((rank for rank in LORA_RANKS if rank >= lora_rank), 0) if lora_rank else 0
        # Level 2 would drop the base weights, which an adapter does not bring back.
        self._sleep_level = min(sleep_level, 1) if max_lora_rank else sleep_level
        chosen = {
            "revision": origin.revision,
            "trust_remote_code": origin.trust_remote_code,
            "hf_overrides": dict(origin.config_overrides) or None,
            "gpu_memory_utilization": flags.vllm_gpu_memory_utilization,
            "tensor_parallel_size": flags.vllm_tensor_parallel_size,
            "max_num_seqs": flags.vllm_max_num_seqs,
            "enforce_eager": flags.vllm_enforce_eager,
            "enable_prefix_caching": flags.vllm_enable_prefix_caching,
            "limit_mm_per_prompt": flags.vllm_limit_mm_per_prompt or (NO_VIDEO if sees_images(config) else None),
            "enable_sleep_mode": bool(sleep_level),
            "enable_lora": bool(max_lora_rank),
            "max_lora_rank": max_lora_rank or None,
            "logprobs_mode": "processed_logprobs",  # divided by temperature
            "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
            "generation_config": "vllm",  # and not the checkpoint's own top-k or penalties
        }
        options |= {key: value for key, value in chosen.items() if value is not None} | (flags.vllm_engine_kwargs or {})
        is_quantized = is_exported_dequantized(load_config(origin))  # `config` may be the dequantized model's
        self._has_placeholder_weights = is_quantized and takes_weights and not max_lora_rank
        self._takes_whole_weights = self._has_placeholder_weights or not is_quantized
        if self._has_placeholder_weights:  # quantizing each update again would round it away
            options |= get_unquantized_options(options.get("hf_overrides") or {})
        try:
            self._llm = self._vllm.LLM(name, **options)
        except (ValueError, TypeError) as error:
            raise UserError(f"vLLM did not start. Check the --vllm_... flags. {error}") from error
        executor = self._llm.llm_engine.vllm_config.parallel_config.distributed_executor_backend
        self._is_in_process = executor in ("uni", "external_launcher")
        is_on_gpu = self._is_in_process and import_module("vllm.platforms").current_platform.is_cuda_alike()
        self._stream = torch.cuda.current_stream() if is_on_gpu else None
        self._spare_ids = range(vocab_size, config.get_text_config().vocab_size)[:MAX_BIASED_IDS]
        self._asleep: list[str] = []
        self._adapter: Any = None
        self._under_way: dict[str, tuple[str, GenerationRequest]] = {}
        self._outputs: dict[str, Any] = {}  # finished and not yet collected, by request id
        self._adapter_ids, self._files = count(1), tempfile.TemporaryDirectory(prefix="swift-vllm-")
        self._info = EngineInfo(
            model=name,
            architecture=architecture_checksum(self._skeleton),
            dtype=str(self._llm.model_config.dtype),
            is_vllm=True,
            context_length=self._llm.model_config.max_model_len,
            max_lora_rank=max_lora_rank,
        )

    @property
    def has_patched_transformers(self) -> bool:
        """For a family that it has no code of its own for, an older vLLM alters transformers' class in this process."""
        is_borrowed = self._is_in_process and self._llm.model_config.using_transformers_backend()
        return is_borrowed and Version(self._vllm.__version__).release < (0, 36)

    def info(self) -> EngineInfo:
        return self._info

    @_on_engine_stream
    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: str = "") -> None:
        self._abort()
        self._wake("weights")
        self._info, stream = replace(self._info, weight_version=""), iter(weights)
        if self._adapter:
            self._llm.llm_engine.remove_lora(self._adapter.lora_int_id)
            self._adapter = None
        folder, first = Path(self._files.name, "weights"), next(stream)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if is_adapter_weight(first[0]):
            self._load_adapter(dict([first, *stream]), folder)
        elif not self._takes_whole_weights:
            raise UserError(
                f"vLLM holds {self._info.model} quantized, so it takes only a plain LoRA adapter within its "
                "--vllm_max_lora_rank. To send whole weights, start it with --vllm_enable_lora false."
            )
        else:
            self._info = replace(self._info, max_lora_rank=0)  # the base that an adapter needs is gone
            self._load_whole(in_checkpoint_form(chain([first], stream), self._skeleton), folder)
            self._has_placeholder_weights = False
        if self._llm.model_config.is_multimodal_model:  # the tower's features belong to the old weights too
            self._llm.llm_engine.reset_encoder_cache()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which belongs to the old weights.")
        self._info = replace(self._info, weight_version=version)

    @_on_engine_stream
    def generate(self, requests: Sequence[GenerationRequest], params: SamplingParams) -> list[Generation]:
        if any(request.on_tokens for request in requests):
            return [self._watched(request, params) for request in requests]
        groups = group_indices([(request.prompt, request.max_new_tokens) for request in requests])
        firsts = [requests[group[0]] for group in groups]
        with self._explaining_refusals():
            settings = [self._settings(first, len(group), params) for first, group in zip(firsts, groups, strict=True)]
            outputs = self._run(list(map(_as_input, firsts)), settings)
        return in_order(groups, map(self._generations, firsts, outputs))

    @_on_engine_stream
    def advance(self, added: Mapping[str, GenerationRequest], params: SamplingParams) -> dict[str, Generation]:
        self._wake("weights", "kv_cache")
        with self._explaining_refusals():
            for key, request in added.items():
                (request_id,) = self._enqueue([_as_input(request)], self._settings(request, 1, params))
                self._under_way[request_id] = key, request
        deadline = time.monotonic() + ADVANCE_SECONDS
        while len(self._outputs) < len(self._under_way) and time.monotonic() < deadline:
            self._step()
        finished = {}
        for request_id in list(self._outputs):
            key, request = self._under_way.pop(request_id)
            (finished[key],) = self._generations(request, self._outputs.pop(request_id))
        return finished

    @_on_engine_stream
    def score(self, requests: Sequence[ScoreRequest], top_k: int = 0, temperature: float = 1.0) -> list[Scores]:
        if temperature != 1:
            raise UserError("vLLM scores given tokens at temperature 1 only. Give --temperature 1.")
        settings = self._vllm.SamplingParams(max_tokens=1, prompt_logprobs=top_k, detokenize=False)
        outputs = self._run([{"prompt_token_ids": list(request.token_ids)} for request in requests], settings)
        return [
            as_scores(
                request,
                [{i: p.logprob for i, p in at.items()} for at in output.prompt_logprobs[request.start :]],
                top_k,
            )
            for request, output in zip(requests, outputs, strict=True)
        ]

    @_on_engine_stream
    def release(self) -> None:
        self._abort()
        if self._sleep_level and len(self._asleep) < 2:
            self._wake("weights", "kv_cache")  # it cannot go to sleep from half awake
            if torch.cuda.is_available():
                torch.cuda.empty_cache()
            self._llm.sleep(self._sleep_level)
            self._asleep = ["weights", "kv_cache"]
            self._info = replace(self._info, weight_version="") if self._sleep_level == 2 else self._info

    def _watched(self, request: GenerationRequest, params: SamplingParams) -> Generation:
        """`LLM`'s own methods give only finished outputs."""
        engine = self._llm.llm_engine
        with self._explaining_refusals():
            settings = self._settings(request, 1, params)
            engine.add_request("watched", _as_input(request), settings, lora_request=self._adapter)
        while True:
            for output in engine.step():
                if request.on_tokens:
                    request.on_tokens(list(output.outputs[0].token_ids))
                if output.finished:
                    return self._generations(request, output)[0]

    def _wake(self, *parts: str) -> None:
        if waking := [part for part in self._asleep if part in parts]:
            torch.cuda.empty_cache()  # what the update left in torch's cache is the room that vLLM needs
            self._llm.wake_up(waking)
            self._asleep = [part for part in self._asleep if part not in parts]

    def _run(self, inputs: list[dict[str, Any]], settings: Any) -> list[Any]:
        self._wake("weights", "kv_cache")
        request_ids = self._enqueue(inputs, settings)
        try:
            while self._llm.llm_engine.has_unfinished_requests():
                raise_if_cancelled()
                self._step()
        except BaseException:
            self._llm.llm_engine.abort_request(request_ids)
            raise
        finally:
            outputs = [self._outputs.pop(request_id, None) for request_id in request_ids]
        return outputs

    def _enqueue(self, inputs: list[dict[str, Any]], settings: Any) -> list[str]:
        """Return the request ids as outputs have them, without the suffix that makes them unique."""
        if self._has_placeholder_weights:
            raise UserError(
                f"This server has no weights for {self._info.model} until a trainer sends them. "
                "To serve the checkpoint itself, use `swift deploy`."
            )
        return [name.partition("-")[0] for name in self._llm.enqueue(inputs, settings, self._adapter, use_tqdm=False)]

    def _step(self) -> None:
        self._outputs |= {output.request_id: output for output in self._llm.llm_engine.step() if output.finished}

    def _settings(self, request: GenerationRequest, size: int, params: SamplingParams) -> Any:
        return self._vllm.SamplingParams(
            n=size,  # one request, so that the prompt is prefilled once
            seed=request.seed >> 2,  # vLLM counts up from it for the group, in a signed integer
            max_tokens=request.max_new_tokens,
            temperature=params.temperature,
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            ignore_eos=True,  # which leaves our own stop ids
            stop_token_ids=sorted(params.stop_ids),
            stop=list(params.stop_words.words) if params.stop_words else None,
            detokenize=bool(params.stop_words),
            skip_special_tokens=False,
            logit_bias=dict.fromkeys(self._spare_ids, -1e4) or None,
            logprobs=None if params.is_filtered else 0,
            structured_outputs=self._vllm.sampling_params.StructuredOutputsParams(regex=params.regex)
            if params.regex
            else None,
        )

    @contextmanager
    def _explaining_refusals(self) -> Iterator[None]:
        try:
            yield
        except self._vllm.exceptions.VLLMValidationError as error:
            raise UserError(f"vLLM refused the sampling flags: {error}") from error

    def _abort(self) -> None:
        """What a failed rollout has left under way."""
        if self._under_way:
            self._llm.llm_engine.abort_request(list(self._under_way))
            self._under_way.clear()
            self._outputs.clear()

    def _generations(self, request: GenerationRequest, output: Any) -> list[Generation]:
        if len(output.prompt_token_ids) != len(request.prompt_ids):
            raise UserError(
                f"vLLM made {len(output.prompt_token_ids)} tokens of a prompt with images, and the trainer "
                f"{len(request.prompt_ids)}. Remove any mm_processor_kwargs, or sample without vLLM."
            )
        return list(map(self._generation, output.outputs))

    def _generation(self, output: Any) -> Generation:
        ids = list(output.token_ids)
        if not ids or max(ids) >= self._vocab_size:
            raise UserError("vLLM returned a completion that is empty, or has an id that the tokenizer lacks.")
        logprobs = [at[token].logprob for token, at in zip(ids, output.logprobs or (), strict=False)]
        return Generation(
            ids, logprobs, "length" if output.finish_reason == "length" else "stop", self._info.weight_version
        )

    def _load_adapter(self, matrices: dict[str, Tensor], folder: Path) -> None:
        rank = max(min(matrix.shape) for matrix in matrices.values())
        targets = sorted({name.split(".")[-3] for name in matrices})
        (folder / "adapter_config.json").write_text(
            json.dumps({"r": rank, "lora_alpha": rank, "target_modules": targets})
        )
        named = {f"base_model.model.{name}": matrix.contiguous() for name, matrix in matrices.items()}
        save_file(named, folder / "adapter_model.safetensors")
        number = next(self._adapter_ids)  # vLLM does not read an id that it knows again
        self._adapter = import_module("vllm.lora.request").LoRARequest(f"policy-{number}", number, str(folder))

    def _load_whole(self, weights: Iterator[tuple[str, Tensor]], folder: Path) -> None:
        if self._is_in_process:
            self._llm.collective_rpc("sync_from_tensors", args=(weights,))
            return
        for number in count():  # workers in other processes read them from files
            shard, size = {}, 0
            while size < BUCKET_BYTES and (item := next(weights, None)):
                shard[item[0]], size = item[1].to("cpu", copy=True).contiguous(), size + item[1].nbytes
            if not shard:
                break
            save_file(shard, folder / f"{number:06d}.safetensors")
        self._llm.collective_rpc("sync_from_files", args=(str(folder),))
        shutil.rmtree(folder)
