"""Which device there is, and what it is good at."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from swift.utils.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_SHARD = "--deepspeed zero3 or --fsdp fsdp2 over more processes"
_SMALLER_PASSES = "a lower --max_tokens_per_pass, --max_completion_length, --max_length or --max_pixels"
_WHAT_HELPS = {
    "loading": f"{_SHARD}, or --quant_method bnb --quant_bits 4",
    "gathering": "--use_vllm true with --vllm_mode server or --vllm_tensor_parallel_size: the built-in sampler needs "
    "a whole copy of the model in each process",
    "sampling": "a lower --sampler_max_rows or --max_completion_length, or with vLLM --offload_model true",
    "sync": "--sleep_level 1, --offload_optimizer true, or a lower --vllm_gpu_memory_utilization",
    "rewards": "a smaller --reward_model, or a reward function that calls a server",
    "teacher": f"--teacher_deepspeed zero3, --teacher_model_server, or {_SMALLER_PASSES}",
    "update": f"--gradient_checkpointing true, {_SMALLER_PASSES}, --sleep_level 1 with vLLM, or {_SHARD}",
    "saving": "--tuner_type lora, or more host memory: the first process gathers the trained weights there",
    "optimizer": f"--tuner_type lora, --deepspeed zero2 or zero2_offload, or {_SHARD}",
}


def find_device(use_cpu: bool = False) -> torch.device:
    if use_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    if (index := int(os.environ.get("LOCAL_RANK", "0"))) >= torch.cuda.device_count():
        raise UserError(f"There are more processes than the {torch.cuda.device_count()} GPUs. Lower NPROC_PER_NODE.")
    return torch.device("cuda", index)


@contextmanager
def naming_memory_errors(phase: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        advice = _WHAT_HELPS.get(phase, _SMALLER_PASSES)
        raise UserError(f"Out of memory in the {phase} phase. Try {advice}. {error}") from error


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)"


def has_fast_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def configure_device(device: torch.device) -> None:
    """Set the process-wide options that suit shapes which change in every pass."""
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans again for each new shape
        return
    # oneDNN and PyTorch's wrapper each keep 1,024 kernels, half a GiB in all, though a shape seldom outlives its pass.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "512")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "256")
    if platform.libc_ver()[0] == "glibc":  # keep freed tensors for reuse: fresh pages cost more than the arithmetic
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that older versions accept
        libc.mallopt(_M_MMAP_THRESHOLD, 2**27)


def get_available_memory(device: torch.device) -> int:
    """Return the bytes that tensors can still take on a GPU. Host memory is not budgeted."""
    if device.type != "cuda":
        return sys.maxsize
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (statistics[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes"))
    free, total = torch.cuda.mem_get_info(device)
    return min(free + reserved, int(total * torch.cuda.get_per_process_memory_fraction(device))) - allocated


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
