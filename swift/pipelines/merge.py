"""`swift export`: an adapter folded into its model, as an ordinary transformers folder."""

import json
import re
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel

from swift.arguments import ExportArguments
from swift.arguments.model import ARGS_FILE, PROMPTING
from swift.model.adapters import language_model
from swift.model.export import whole_weights
from swift.model.loading import end_of_sequence_ids, obtain, skeleton, stored_dtype
from swift.model.weights import Weights
from swift.pipelines.assembly import template_of
from swift.pipelines.models import finished_model
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

_DRAFT = ".draft-"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
MARK = "merged_from"  # in args.json; only a folder that has it is ever replaced


def export(args: ExportArguments) -> str:
    target = Path(args.output_dir).expanduser().resolve()
    _check_target(target, args)
    source = finished_model(args)
    template = template_of(source, args)
    args.torch_dtype = args.torch_dtype or stored_dtype(source.config)
    model = obtain(source, torch.device("cpu"))
    merged = _merged(model)
    # A base model's own EOS is often not what its chat template ends a turn with.
    merged.generation_config.eos_token_id = sorted(end_of_sequence_ids(source) | template.stop_ids)
    flags: dict[str, Any] = {name: getattr(args, name) for name in PROMPTING}
    flags |= {"system_text": template.default_system, MARK: args.adapters[0]} | args.saved_tool_flags
    try:
        target.mkdir(parents=True, exist_ok=True)
        # Inside, because the folder may be a mount point. Nothing there is touched until the new model is whole.
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=target) as scratch:
            merged.save_pretrained(draft := Path(scratch), max_shard_size=args.max_shard_size.upper())
            template.save(draft)
            (draft / ARGS_FILE).write_text(json.dumps(flags, indent=2), encoding="utf-8")
            _check_target(target, args)
            for old in [file for file in target.iterdir() if _WEIGHTS.fullmatch(file.name)]:
                old.unlink()
            for new in sorted(draft.iterdir()):
                new.replace(target / new.name)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {target}. Is the disk full? {error}") from error
    get_logger().info("Wrote %s, in %s.", target, merged.dtype)
    return str(target)


def _check_target(target: Path, args: ExportArguments) -> None:
    if not target.exists() or (target.is_dir() and all(own.name.startswith(_DRAFT) for own in target.iterdir())):
        return
    if not args.exist_ok:
        raise UserError(f"{target} exists. Give another --output_dir, or --exist_ok true to replace an earlier export.")
    is_export = (target / ARGS_FILE).is_file() and f'"{MARK}":'.encode() in (target / ARGS_FILE).read_bytes()
    if not is_export or target == Path(args.model).resolve():
        raise UserError(f"{target} is the base model, or no earlier export, so it stays. Give another --output_dir.")


def _merged(model: torch.nn.Module) -> PreTrainedModel:
    adapted, weights = language_model(model), dict(whole_weights(Weights(model)))
    config = deepcopy(adapted.config)
    vars(config).pop("quantization_config", None)
    head = next(name for name, module in adapted.named_modules() if module is adapted.get_output_embeddings())
    for part in (config, config.get_text_config()):  # an adapter on either end parts them
        part.tie_word_embeddings = f"{head}.weight" not in weights
    merged = skeleton(config, dtype=adapted.get_input_embeddings().weight.dtype)
    merged.load_state_dict(weights, strict=False, assign=True)
    merged.tie_weights()
    if missing := [name for name, weight in merged.state_dict().items() if weight.is_meta]:
        raise UserError(f"This adapter cannot be merged: {missing[0]} would be missing.")
    merged.generation_config = deepcopy(adapted.generation_config)
    for name in (
        () if merged.generation_config.do_sample else _SAMPLING
    ):  # idle there, and transformers will not save them
        setattr(merged.generation_config, name, None)
    return merged
