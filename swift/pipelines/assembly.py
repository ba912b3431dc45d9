"""Building a trainer from flat arguments. Weights are loaded last, after every check that can do without them."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from swift.arguments import InferArguments, RLHFArguments, SftArguments
from swift.arguments.model import ModelArguments
from swift.dataset import load_dataset
from swift.dataset.row_sets import RowSet
from swift.model.loading import DeferredModel, processor_of
from swift.pipelines.models import REF_ADAPTER, TEACHER_ADAPTER, plain_model, teacher_model, trained_model
from swift.rlhf_trainers import DPOTrainer, GKDTrainer, GRPOTrainer, SftTrainer
from swift.rlhf_trainers.base import SampleTrainer
from swift.template import Template, get_template
from swift.trainers.checkpoint import is_format1_run
from swift.trainers.run_folder import check_output_dir, checkpoint_to_resume, format_jsonl
from swift.utils.errors import UserError
from swift.utils.logger import get_logger


def build_trainer(args: SftArguments | RLHFArguments) -> Any:
    check_output_dir(args, args.resume_from_checkpoint)
    resumed = checkpoint_to_resume(args.resume_from_checkpoint, args)
    is_format1 = bool(resumed and is_format1_run(resumed))
    model = trained_model(args)
    read = partial(read_rows, args, seed=args.data_seed, shuffle=args.dataset_shuffle, as_format1=is_format1)
    ratio = 0 if args.val_dataset else args.split_dataset_ratio
    train_rows, split_off = read(args.dataset, split_dataset_ratio=ratio, streaming=args.streaming)
    parts: dict[str, Any] = {
        "model": model,
        "args": args,
        "template": template_of(model, args if is_format1 else _inherit_prompting(args, resumed)),
        "train_dataset": train_rows,
        "eval_dataset": read(args.val_dataset, shuffle=False)[0] if args.val_dataset else split_off,
    }
    trainer = SftTrainer(**parts) if isinstance(args, SftArguments) else _rlhf_trainer(args, parts, read)
    if split_off and not args.dry_run and trainer.world.is_first:
        trainer.run_files["val_dataset.jsonl"] = format_jsonl(split_off)
    return trainer


def _inherit_prompting(args: SftArguments | RLHFArguments, resumed: Path | None) -> ModelArguments:
    """Return a copy of `args` with the prompting of the checkpoint whose weights training starts from."""
    prompting = copy(args)
    if resumed and args.given("ref_adapters") and not args.adapters:  # the resumed checkpoint stands in for --adapters
        prompting.adapters = [str(resumed)]
    prompting.restore_prompting(Path([*prompting.adapters, args.model][0]).expanduser())
    if prompting.system_text:
        get_logger().info("The system text is the checkpoint's: %r", prompting.system_text)
    return prompting


def _rlhf_trainer(args: RLHFArguments, parts: dict[str, Any], read: Callable[..., Any]) -> SampleTrainer:
    if args.rlhf_type != "gkd":
        parts["ref_model"] = plain_model(args, args.ref_model) if args.ref_model and args.beta else None
        parts["ref_adapter_name"] = REF_ADAPTER if args.ref_adapters else None
    if args.rlhf_type == "dpo":
        return DPOTrainer(**parts)
    parts["teacher_model"] = teacher = teacher_model(args, parts["model"])
    parts["teacher_adapter_name"] = TEACHER_ADAPTER if args.teacher_adapters and teacher is parts["model"] else None
    if args.rlhf_type == "gkd":
        return GKDTrainer(**parts)
    chord_rows = read(args.chord_sft_dataset)[0] if args.chord_sft_dataset else None
    return GRPOTrainer(reward_funcs=args.reward_funcs, chord_sft_dataset=chord_rows, **reward_models(args), **parts)


def read_rows(args: ModelArguments, names: list[str], **options: Any) -> tuple[RowSet, RowSet | None]:
    return load_dataset(names, columns=args.columns, strict=args.strict, use_hf=args.use_hf, **options)


def template_of(model: DeferredModel, args: ModelArguments) -> Template:
    processor = processor_of(model)
    if args.chat_template:
        processor.chat_template = args.chat_template
    template = get_template(
        processor,
        args.system,
        args.max_length,
        template_type=args.template,
        truncation_strategy=args.truncation_strategy,
        enable_thinking=args.enable_thinking,
        response_prefix=args.response_prefix,
        agent_template=None if args.agent_template == "hermes" else args.agent_template,
        max_pixels=args.max_pixels,
        use_chat_template=args.use_chat_template is not False,
    )
    return replace(template, default_system=args.system_text) if args.system_text else template


def reward_models(args: RLHFArguments | InferArguments) -> dict[str, Any]:
    models = [plain_model(args, name, may_classify=True) for name in args.reward_model]
    names: list[Any] = args.reward_template or [None] * len(models)
    if len(names) != len(models):
        raise UserError(f"--reward_template needs one value for each of the {len(models)} reward models.")
    templates = [
        get_template(processor_of(model), template_type=name, max_pixels=args.max_pixels)
        for model, name in zip(models, names, strict=True)
    ]
    return {"reward_model": models, "reward_template": templates}
