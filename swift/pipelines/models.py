"""The models that flags name, each with the function that will load it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import BitsAndBytesConfig, set_seed

from swift.arguments import ExportArguments, InferArguments, RLHFArguments, SftArguments
from swift.arguments.base import log_idle
from swift.arguments.model import check_adapter_folder
from swift.model.adapters import is_parameter_adapter, new_lora
from swift.model.device import find_device
from swift.model.fingerprint import compute_fingerprint, is_same_base
from swift.model.loading import DeferredModel, default_dtype, defer, is_classifier, load_model, skeleton
from swift.model.origin import Origin, sees_images
from swift.model.vision import ALIGNER, LLM, VIT, parts_by_module
from swift.model.vocabulary import extend_vocabulary, list_embedding_names
from swift.trainers.run_folder import checkpoint_to_resume
from swift.utils.errors import UserError
from swift.utils.hub import split_hub
from swift.utils.logger import get_logger

Training = SftArguments | RLHFArguments
REF_ADAPTER, TEACHER_ADAPTER = "reference", "teacher"


def plain_model(
    args: Training | InferArguments | ExportArguments,
    name: str,
    revision: str | None = None,
    may_classify: bool = False,
) -> DeferredModel:
    overrides = args.config_overrides if name == args.model else None
    origin = Origin("".join(split_hub(name, args.use_hf)), revision, args.trust_remote_code, overrides or {})
    quantization = None
    if args.quant_method:
        if not find_spec("bitsandbytes"):
            raise UserError("--quant_method bnb needs bitsandbytes. Install swift-rlhf[bnb].")
        quantization = partial(
            BitsAndBytesConfig,
            load_in_4bit=args.quant_bits == 4,
            load_in_8bit=args.quant_bits == 8,
            bnb_4bit_quant_type=args.bnb_4bit_quant_type,
            bnb_4bit_use_double_quant=args.bnb_4bit_use_double_quant,
        )

    def load(device: torch.device) -> nn.Module:
        dtype = args.torch_dtype or default_dtype(model.config, find_device(args.use_cpu))
        set_seed(args.seed)  # for weights that the checkpoint lacks, in every process and in a reference
        loaded = load_model(origin, dtype, device, quantization, as_classifier=may_classify and is_classifier(model))
        if quantization and _has_fused_experts(loaded):
            get_logger().warning("bitsandbytes leaves the experts of %s unquantised, so it saves little.", name)
        return loaded

    return (model := defer(origin, load))


def finished_model(args: InferArguments | ExportArguments) -> DeferredModel:
    base = plain_model(args, args.model, args.model_revision)
    if not args.adapters:
        return base
    base = extend_vocabulary(base, folder := args.adapters[0], [])

    def load(device: torch.device) -> nn.Module:
        model = base.load(device)
        if args.base_fingerprint and not is_same_base(args.base_fingerprint, compute_fingerprint(model)):
            raise UserError(
                f"The weights of {args.model} are not those that {folder} was trained on. Give the original base as "
                "--model, with its --model_revision. To use these weights anyway, give --load_args false."
            )
        return _load_adapter(model, folder, "adapters")

    return replace(base, load=load)


def trained_model(args: Training) -> DeferredModel:
    for name in args.given("*adapters"):
        check_adapter_folder(*getattr(args, name))
    base = _with_added_tokens(plain_model(args, args.model, args.model_revision), args)
    if not sees_images(base.config):
        log_idle(dict.fromkeys(args.given("freeze_* max_pixels"), "The model has no vision tower."))
    elif args.freeze_vit and args.freeze_aligner and args.freeze_llm:
        raise UserError("--freeze_llm leaves nothing to train. Give --freeze_vit false or --freeze_aligner false.")
    prepare = _with_frozen_parts if args.tuner_type == "full" else _with_adapters
    return replace(base, load=lambda device: prepare(base.load(device), args))


def teacher_model(args: RLHFArguments, student: DeferredModel) -> DeferredModel | None:
    if _teaches_itself(args):
        return student
    if not args.teacher_model:
        return None
    is_same = args.teacher_model == args.model
    base = plain_model(
        args, args.teacher_model, args.teacher_model_revision or (args.model_revision if is_same else None)
    )
    if not args.teacher_adapters:
        return base
    base = extend_vocabulary(base, args.teacher_adapters[0], [])
    return replace(
        base, load=lambda device: _load_adapter(base.load(device), args.teacher_adapters[0], "teacher_adapters")
    )


def _with_added_tokens(base: DeferredModel, args: Training) -> DeferredModel:
    adapters = [*args.adapters, *getattr(args, "ref_adapters", ())]
    base = extend_vocabulary(base, adapters[0], []) if adapters else base
    new_tokens = args.read_new_special_tokens()
    if adapters and (missing := [token for token in new_tokens if token not in base.tokenizer.get_added_vocab()]):
        raise UserError(
            f"--new_special_tokens has {missing[0]}, which the adapter {adapters[0]} has no embedding for. Merge the "
            "adapter with `swift export`, and give the result as --model."
        )
    return extend_vocabulary(base, None, new_tokens) if new_tokens and not adapters else base


def _list_modules_to_save(model: nn.Module, args: Training) -> list[str]:
    """New tokens can be learned only through the embedding and the output layer."""
    names = [name.rpartition(".")[2] for name in list_embedding_names(model)] if args.new_special_tokens else []
    return list(dict.fromkeys([*args.modules_to_save, *names]))


def _select_lora_dropout(model: nn.Module, args: Training) -> float | None:
    if not isinstance(args, SftArguments):
        return 0.0
    if not args.given("lora_dropout") and _has_fused_experts(model):
        adapted = new_lora(skeleton(model.config), args.target_regex or args.target_modules, [])
        if any(map(is_parameter_adapter, adapted.modules())):
            get_logger().info("--lora_dropout defaults to 0 here: peft has no dropout for fused experts.")
            return 0.0
    return args.lora_dropout


def _has_fused_experts(model: nn.Module) -> bool:
    return any(weight.ndim == 3 and "experts" in name for name, weight in model.named_parameters())


def _teaches_itself(args: RLHFArguments) -> bool:
    is_same = args.teacher_model and Path(args.teacher_model).resolve() == Path(args.model).resolve()
    return bool(is_same) and args.teacher_model_revision in (None, args.model_revision) and args.tuner_type == "lora"


def _frozen_modules(model: nn.Module, args: Training) -> list[str]:
    is_frozen = {VIT: args.freeze_vit, ALIGNER: args.freeze_aligner, LLM: args.freeze_llm and sees_images(model.config)}
    return [name for name, part in parts_by_module(model).items() if is_frozen[part]]


def _with_frozen_parts(model: nn.Module, args: Training) -> nn.Module:
    for name in _frozen_modules(model, args):
        for weight in model.get_submodule(name).parameters(recurse=False):
            weight.requires_grad_(False)
    return model


def _with_adapters(model: nn.Module, args: Training) -> nn.Module:
    set_seed(args.seed)
    if args.adapters:
        model = _load_adapter(model, args.adapters[0], "adapters", is_trainable=True)
    elif args.given("ref_adapters") and (resumed := checkpoint_to_resume(args.resume_from_checkpoint, args)):
        # ms-swift resumes such a run without the --adapters that gave its adapter a shape.
        model = _load_adapter(model, str(resumed), "resume_from_checkpoint", is_trainable=True)
    else:
        options: dict[str, Any] = {
            "r": args.lora_rank,
            "lora_alpha": args.lora_alpha,
            "use_rslora": args.use_rslora,
            "use_dora": args.use_dora,
        }
        with _fitting("--target_modules, --target_regex or --modules_to_save"):
            targets = args.target_regex or args.target_modules
            options["lora_dropout"] = _select_lora_dropout(model, args)
            model = new_lora(
                model, targets, _list_modules_to_save(model, args), _frozen_modules(model, args), **options
            )
    if isinstance(args, SftArguments):
        return model
    if args.ref_adapters and args.rlhf_type != "gkd":
        _load_adapter(model, args.ref_adapters[0], "ref_adapters", REF_ADAPTER)
    if args.teacher_adapters and args.rlhf_type != "dpo" and _teaches_itself(args):
        _load_adapter(model, args.teacher_adapters[0], "teacher_adapters", TEACHER_ADAPTER)
    return model


def _load_adapter(
    model: nn.Module, folder: str, flag: str, name: str = "default", is_trainable: bool = False
) -> nn.Module:
    options = {"adapter_name": name, "is_trainable": is_trainable, "strict_adapter_check": "error"}
    options["torch_device"] = "cpu"  # or every process would read it onto the first GPU
    with _fitting(f"--{flag} {folder}"):
        if not isinstance(model, PeftModel):
            return PeftModel.from_pretrained(model, folder, **options)
        model.load_adapter(folder, **options)
        return model


@contextmanager
def _fitting(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, re.error) as error:
        raise UserError(f"{what} does not fit the model: {shorten(str(error), 400)}") from error
