"""What a resumed run must share with the run that wrote its checkpoint. Each key names what to restore."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sized
from itertools import chain
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from swift.arguments import TrainerConfig
from swift.dataset.format1 import FORMAT1_ADVICE
from swift.dataset.row_sets import RowSet
from swift.model.weights import Weights
from swift.utils.errors import UserError

SAMPLED_VALUES = 251  # of a dataset's rows or a tensor's entries; a prime, so that it does not fall on one column
_FLAGS = {
    "rows": "training rows (--dataset, --split_dataset_ratio, --data_seed)",
    "checksum": "training rows (the contents of --dataset)",
    "chord_checksum": "supervised rows (--chord_sft_dataset)",
    "order": "row order (--data_seed, --dataset_shuffle)",
    "sharding": "sharding (--deepspeed with its number of processes, or --fsdp)",
    "trained": "trained weights (--tuner_type and the LoRA flags)",
    "frozen": "frozen weights (--model, --ref_model, --ref_adapters, --sync_ref_model, --teacher_model)",
}


def data_identity(rows: RowSet, args: TrainerConfig) -> dict[str, Any]:
    dialogues = [row["messages"] for row in rows.sample(SAMPLED_VALUES)]
    checksum = zlib.crc32(json.dumps(dialogues, sort_keys=True, default=str).encode())
    return {
        "rows": [len(rows) if isinstance(rows, Sized) else None, checksum],
        "checksum": rows.compute_checksum(),
        "order": args.data_seed if args.dataset_shuffle else None,
        "sharding": [args.zero_stage, args.world_size] if args.zero_stage else "fsdp" * (args.fsdp is not None) or None,
    }


def weights_identity(weights: Weights, others: Iterable[Weights]) -> dict[str, Any]:
    """`others` are the reference or the teacher, which a checkpoint does not hold."""
    model = weights.outline
    frozen = chain(
        (weights.read(weight) for weight in model.parameters() if not weight.requires_grad),
        (other.read(weight) for other in others for weight in other.outline.parameters()),
    )
    sizes = [weight.numel() for weight in model.parameters() if weight.requires_grad]
    scales = {scale for layer in model.modules() if isinstance(layer, LoraLayer) for scale in layer.scaling.values()}
    return {"trained": [sizes, sorted(scales)], "frozen": _fingerprint(frozen)}


def check_identity(saved: Mapping[str, Any], current: Mapping[str, Any], lacks_format1: bool) -> None:
    """Format 1 has no checksums, so its rows are compared by their count and a sample.

    `lacks_format1` means that the run began under format 1, and its rows were now read without `as_format1`.
    """
    if keys := [key for key, value in current.items() if saved.get(key, value) != value]:
        differences = " and ".join(f"other {_FLAGS[key]}" for key in keys if key != "checksum" or "rows" not in keys)
        if lacks_format1 and {"rows", "checksum"} & {*keys}:
            raise UserError(
                f"The checkpoint was made with {differences}. {FORMAT1_ADVICE} For any other train_dataset, set "
                "resume_from_checkpoint in the trainer's config instead of passing it to train()."
            )
        raise UserError(
            f"The checkpoint was made with {differences}. To resume, restore the values in its args.json. For a new "
            "experiment, give another --output_dir; to start that from the checkpoint's weights, give the checkpoint "
            "as --adapters or --model."
        )


def _fingerprint(weights: Iterable[Tensor]) -> int:
    """Taken in bf16, so that the same weights match in a wider --torch_dtype."""
    values = [w.flatten()[:: w.numel() // SAMPLED_VALUES + 1].to("cpu", torch.bfloat16, copy=True) for w in weights]
    return zlib.crc32(torch.cat(values).view(torch.int16).numpy().tobytes()) if values else 0
