"""The flags of vLLM, and of the servers that a trainer calls."""

import json
import os
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from swift.utils.errors import UserError
from swift.utils.flags import flag

API_KEY_VARIABLE = "SWIFT_API_KEY"
DEFAULT_PORT = 8000


@dataclass(kw_only=True)
class VllmFlags:
    """vLLM, where it runs in this process."""

    vllm_gpu_memory_utilization: float | None = flag(
        None, "Share of each GPU that vLLM takes. Default: 0.9 in a server, 0.4 beside a trainer.", above=0, at_most=1
    )
    vllm_tensor_parallel_size: int = flag(1, "GPUs that one copy of the model is split over.", at_least=1)
    vllm_max_model_len: int | None = flag(
        None,
        "Most tokens in a prompt and its completion together. Default beside a trainer: --max_length and a completion, "
        "or else as much of the model's context as fits.",
        at_least=2,
    )
    vllm_max_num_seqs: int | None = flag(
        None, "Completions decoded at once. Default beside a trainer: a rollout's, from 64 to 512.", at_least=1
    )
    vllm_enforce_eager: bool = flag(False, "Start sooner and decode more slowly, with no compilation or CUDA graphs.")
    vllm_enable_prefix_caching: bool = flag(True, "Reuse what prompts share. The cache is cleared at each sync.")
    vllm_enable_lora: bool = flag(False, "Run LoRA as an adapter, so that only it is synced. Decoding is slower.")
    vllm_limit_mm_per_prompt: dict[str, Any] | None = flag(None, "JSON, passed to vLLM as limit_mm_per_prompt.")
    vllm_engine_kwargs: dict[str, Any] | None = flag(None, "JSON of further arguments of vllm.LLM.")


@dataclass(kw_only=True)
class EngineFlags:
    """Who samples."""

    use_vllm: bool = flag(False, "Sample with vLLM or a rollout server, and not with the built-in sampler.")
    vllm_mode: str = flag(
        None,
        "vLLM in this process, or `swift rollout` servers. Default: server if one is named, else colocate.",
        choices=("colocate", "server"),
    )
    sleep_level: int = flag(
        0,
        "During the update vLLM frees its cache (1, 2), and parks (1) or drops (2) its weights.",
        at_least=0,
        at_most=2,
    )
    offload_model: bool = flag(False, "Keep the trained model in host memory while vLLM samples.")
    offload_optimizer: bool = flag(False, "Keep the optimiser's state there too.")
    offload_teacher_model: bool = flag(False, "Keep a separate teacher off the GPU, except while it scores.")
    structured_outputs_regex: str | None = flag(None, "A regular expression that vLLM makes each completion match.")
    max_sync_gap: float | None = flag(
        None,
        "Stop if, after a sync, the sampler's log-probs are further than this from the trainer's on average. Default: "
        "0.02 in float32, else 0.2.",
        above=0,
    )
    async_generate: bool = flag(False, "In server mode, sample and score the next step's rollout during this update.")


@dataclass(kw_only=True)
class RemoteFlags:
    """Servers."""

    vllm_server_host: list[str] = flag([], "Hosts of rollout servers. Default: 127.0.0.1.")
    vllm_server_port: list[int] = flag([], "Their ports, or one for all. Default: 8000.", at_least=1, at_most=65535)
    vllm_server_base_url: list[str] = flag([], "Their URLs, in place of hosts and ports.")
    vllm_server_timeout: float = flag(240.0, "Seconds to wait for any server to start, or to come back.", above=0)
    server_request_timeout: float = flag(1800.0, "Seconds that any server may take over one request.", above=0)
    teacher_model_server: str | None = flag(
        None, 'A teacher\'s URL (vllm serve or swift deploy), or JSON for several: [{"url": ..., "tags": [...]}].'
    )
    teacher_tag_key: str = flag("dataset", "The column whose value picks a row's teacher by its tags.")


class TeacherAddress(NamedTuple):
    url: str
    tags: list[str]


def api_key() -> str:
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def rollout_urls(args: RemoteFlags) -> list[str]:
    if args.vllm_server_base_url:
        return [_checked_url(url, "vllm_server_base_url") for url in args.vllm_server_base_url]
    hosts, ports = args.vllm_server_host or ["127.0.0.1"], args.vllm_server_port or [DEFAULT_PORT]
    count = max(len(hosts), len(ports))
    if {len(hosts), len(ports)} - {1, count}:
        raise UserError("--vllm_server_port needs one port for each --vllm_server_host, or one for all.")
    pairs = zip(hosts * (count // len(hosts)), ports * (count // len(ports)), strict=True)
    # An IPv6 address needs brackets.
    return [
        _checked_url(f"http://{f'[{host}]' if ':' in host else host}:{port}", "vllm_server_host")
        for host, port in pairs
    ]


def teacher_addresses(text: str) -> list[TeacherAddress]:
    try:
        entries: Any = json.loads(text) if text.lstrip().startswith("[") else [{"url": text}]
        addresses = [TeacherAddress(entry["url"].strip(), entry.get("tags", [])) for entry in entries]
        is_valid = addresses and all(isinstance(address.tags, list) for address in addresses)
    except (ValueError, TypeError, KeyError, AttributeError):
        is_valid = False
    if not is_valid:
        raise UserError('--teacher_model_server takes a URL, or JSON like [{"url": "http://...", "tags": ["maths"]}].')
    tags = [str(tag) for address in addresses for tag in address.tags]
    if len(addresses) > 1 and (len(set(tags)) < len(tags) or not all(address.tags for address in addresses)):
        raise UserError("With several teachers in --teacher_model_server, each needs tags that no other has.")
    return [TeacherAddress(_checked_url(url, "teacher_model_server"), list(map(str, tags))) for url, tags in addresses]


def _checked_url(url: str, name: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError(f"--{name} gives {url!r}, which is not a URL like http://127.0.0.1:{DEFAULT_PORT}.")
    if parts.username:  # flags are written to args.json and the log
        raise UserError(f"--{name} must not hold a password. Put the key in {API_KEY_VARIABLE}.")
    return url.rstrip("/").removesuffix("/v1")
