"""The engine that the flags ask for. Servers and imports are checked before weights load, and vLLM starts after."""

import math

from torch import nn

from swift.arguments import RLHFConfig
from swift.arguments.base import log_idle
from swift.arguments.engine_flags import rollout_urls
from swift.infer_engine.connection import Connection
from swift.infer_engine.pool import EnginePool
from swift.infer_engine.remote_engine import RemoteEngine, RemoteScorer
from swift.infer_engine.vllm_engine import FIT_TO_MEMORY, VllmEngine, check_engine_kwargs, import_vllm
from swift.model.adapters import language_model
from swift.model.export import adapter_rank, architecture_checksum, has_adapted_end
from swift.model.loading import ModelSource, skeleton
from swift.model.origin import Origin
from swift.model.policy import Policy
from swift.template import Template
from swift.trainers.backend import Backend
from swift.utils.errors import UserError

GPU_SHARE = 0.4
# Decoded at once: a rollout's, within these. vLLM reserves memory for each, and evaluation may have more.
MIN_SEQUENCES, MAX_SEQUENCES = 64, 512
CHECKED_IDS = 4096


def check_engine(args: RLHFConfig, model: ModelSource, template: Template, has_images: bool) -> EnginePool | None:
    """In server mode, the servers."""
    if args.vllm_mode == "colocate":
        if not model.name_or_path:
            raise UserError("vLLM loads the model by its name. Load it from a folder or a hub.")
        check_engine_kwargs(args)
        import_vllm()
        return None
    servers = [RemoteEngine(Connection(url, "rollout server", args)) for url in rollout_urls(args)]
    architecture = architecture_checksum(skeleton(model.config))
    for server in servers:
        info, name = server.info(), server.connection.name
        if not server.takes_weights:
            raise UserError(f"{name} is `swift deploy`, whose weights stay as they are. Start it with `swift rollout`.")
        if info.architecture != architecture:
            raise UserError(
                f"{name} serves {info.model}, which is not shaped like {model.name_or_path}. Give both one --model."
            )
        if args.structured_outputs_regex and not info.is_vllm:
            raise UserError(f"{name} has the built-in sampler, which cannot follow --structured_outputs_regex.")
        if has_images and not info.is_vllm:
            raise UserError(f"{name} has the built-in sampler, which a server cannot give images. Serve with vLLM.")
        check_remote_vocabulary(server, template)
    return EnginePool(servers)


def check_remote_vocabulary(server: RemoteScorer, template: Template) -> None:
    """Ids from all over the vocabulary must read the same there. Either side may have added tokens at the end."""
    size = template.tokenizer.vocab_size
    ids = sorted({*range(0, size, size // CHECKED_IDS + 1), size - 1, *template.stop_ids})
    if "".join(server.decode(ids).split()) != "".join(template.decode(ids).split()):  # decoders tidy spaces differently
        raise UserError(f"{server.connection.name} has another vocabulary. Serve a model with this one's tokenizer.")


def check_tied_weights(trained: nn.Module) -> None:
    """An engine's copy of a tied model has one matrix for both, so training must not part them."""
    model = language_model(trained)
    if getattr(model.config, "tie_word_embeddings", False) and has_adapted_end(model):
        raise UserError(
            "This model's embedding and output layer are tied, and an adapter on either would part them, which "
            "--use_vllm cannot follow. Leave them out of --target_modules and --modules_to_save, or do without vLLM."
        )


def start_colocated(
    args: RLHFConfig, origin: Origin, policy: Policy, backend: Backend, max_model_len: int | None
) -> VllmEngine:
    """Without `max_model_len`, the run has no bound on its prompts, and takes the context that fits in memory."""
    engine_count = max(args.world_size // args.vllm_tensor_parallel_size, 1)
    max_num_seqs = min(max(math.ceil(args.generation_batch_size / engine_count), MIN_SEQUENCES), MAX_SEQUENCES)
    model, on_gpu = language_model(policy.weights.outline), policy.device.type == "cuda"
    rank = adapter_rank(model) if args.vllm_enable_lora else None
    if not rank:
        log_idle(
            dict.fromkeys(args.given("vllm_enable_lora"), "More than plain LoRA is trained, so whole weights are sent.")
        )
    if not on_gpu:
        log_idle(dict.fromkeys(args.given("sleep_level offload_model offload_optimizer"), "There is no GPU to share."))
    with backend.offloaded(args.offload_model, args.offload_optimizer):  # vLLM measures the free memory as it starts
        engine = VllmEngine(
            origin,
            model.config,
            policy.head.vocab_size,
            args,
            lora_rank=rank,
            sleep_level=args.sleep_level if on_gpu else 0,
            takes_weights=True,
            dtype=policy.dtype,
            max_model_len=max_model_len or FIT_TO_MEMORY,
            max_num_seqs=max_num_seqs,
            seed=args.seed,
            gpu_memory_utilization=GPU_SHARE,
            **({"distributed_executor_backend": "external_launcher"} if args.world_size > 1 else {}),
        )
        engine.release()
    if engine.has_patched_transformers:
        raise UserError(
            f"This vLLM cannot share a process with {type(model).__name__}. Use 0.36, or --vllm_mode server."
        )
    return engine
