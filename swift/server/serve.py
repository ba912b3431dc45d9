"""Flags to a running server."""

import signal
import sys
import threading
from functools import partial
from socket import socket

import uvicorn

from swift.arguments import RolloutArguments
from swift.arguments.engine_flags import api_key
from swift.infer_engine.own_copy_engine import OwnCopyEngine
from swift.infer_engine.pool import EnginePool
from swift.infer_engine.protocol import ReplicaEngine
from swift.infer_engine.user_key import ensure_user_key
from swift.infer_engine.vllm_engine import VllmEngine, check_engine_kwargs
from swift.model.device import configure_device, find_device
from swift.model.loading import (
    context_length,
    default_dtype,
    defer,
    end_of_sequence_ids,
    load_model,
    shortest,
    skeleton,
)
from swift.model.origin import Origin, load_config
from swift.model.probe import usable_vocab_size
from swift.server.app import Routes, build_app
from swift.server.guard import listen
from swift.server.replicas import SPAWN_CONTEXT, start_replicas
from swift.server.staging import Staging
from swift.template import Template
from swift.utils.hub import split_hub
from swift.utils.logger import get_logger

GPU_SHARE = 0.9
SHUTDOWN_SECONDS = 5


def serve(args: RolloutArguments, takes_weights: bool) -> None:
    check_engine_kwargs(args)
    with listen(args.host, args.port) as listener:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # an orderly exit, which removes temporary weights
        build_server(args, takes_weights, listener).run([listener])


def build_server(args: RolloutArguments, takes_weights: bool, listener: socket) -> uvicorn.Server:
    key = api_key() or ensure_user_key()
    name = "".join(split_hub(args.model, args.use_hf))
    origin = Origin(name, args.model_revision, args.trust_remote_code, args.config_overrides or {})
    model = defer(origin, partial(load_model, origin, args.torch_dtype))
    config, tokenizer = model.config, model.tokenizer
    vocab_size, copies = usable_vocab_size(tokenizer, config), args.vllm_data_parallel_size
    build = partial(_build_engine, args, origin, vocab_size, takes_weights)
    cancel_event = threading.Event() if copies == 1 else SPAWN_CONTEXT.Event()
    start = partial(start_replicas, build, copies, args.vllm_tensor_parallel_size, cancel_event)
    engine = build() if copies == 1 else EnginePool(start())
    staging = Staging(skeleton(config)) if takes_weights else None
    eos_token_ids = end_of_sequence_ids(model) | ({tokenizer.eos_token_id} - {None})
    routes = Routes(engine, Template(tokenizer), vocab_size, eos_token_ids, args.max_logprobs, staging, cancel_event)
    app = build_app(routes, key, is_user_key=not api_key())
    backend = "vLLM" if args.infer_backend == "vllm" else "the built-in sampler"
    get_logger().info("Serving %s with %s on %s, port %d.", args.model, backend, *listener.getsockname()[:2])
    return uvicorn.Server(
        uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=SHUTDOWN_SECONDS)
    )


def _build_engine(args: RolloutArguments, origin: Origin, vocab_size: int, takes_weights: bool) -> ReplicaEngine:
    device, config = find_device(), load_config(origin)
    configure_device(device)
    context = shortest(context_length(config), args.vllm_max_model_len)
    if args.infer_backend != "vllm":
        return OwnCopyEngine(load_model(origin, args.torch_dtype, device), vocab_size, context, args.fast_kernels)
    return VllmEngine(
        origin,
        config,
        vocab_size,
        args,
        lora_rank=args.vllm_max_lora_rank if args.vllm_enable_lora else None,
        takes_weights=takes_weights,
        dtype=args.torch_dtype or default_dtype(config, device),
        max_model_len=context,
        max_logprobs=args.max_logprobs,
        gpu_memory_utilization=GPU_SHARE,
    )
