"""The flags of `swift infer`, `swift export` and `swift report`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from swift.arguments.base import CheckedFlags, IdleRule, TakesAnyFlag
from swift.arguments.engine_flags import VllmFlags
from swift.arguments.idle import REWARD_RULES, always_idle, flag_names
from swift.arguments.model import CheckpointArguments
from swift.arguments.objective_flags import RewardFlags
from swift.arguments.pipeline_flags import RewardSourceFlags
from swift.arguments.trainer_flags import FAST_KERNELS_HELP, TurnFlags
from swift.utils.config_file import config_path
from swift.utils.errors import UserError
from swift.utils.flags import flag
from swift.utils.parsing import name_and_value, split_at_flags


@dataclass(kw_only=True)
class InferFlags:
    """Inference."""

    val_dataset: list[str] = flag(
        [], "Rows to answer, written like training's. Without any, it chats.", alias="dataset"
    )
    val_dataset_sample: int | None = flag(None, "Answer only about so many rows, evenly spaced.", at_least=1)
    result_path: str | None = flag(
        None, "The JSONL file that answers are added to. Default for a dataset: result/MODEL_NAME/DATE-TIME.jsonl."
    )
    write_batch_size: int = flag(1024, "Completions that are sampled, scored and written together.", at_least=1)
    num_generations: int = flag(1, "Completions of each row.", at_least=1, alias="num_return_sequences")
    stream: bool = flag(None, "Print each reply as it is written, one at a time. Default: in a chat.")
    infer_backend: str = flag(
        "transformers", "vLLM, or the built-in sampler (transformers, pt).", choices=("vllm", "transformers", "pt")
    )
    sampler_max_rows: int = flag(256, "Completions decoded at once.", at_least=1, alias="max_batch_size")
    fast_kernels: bool = flag(True, FAST_KERNELS_HELP)
    use_cpu: bool = flag(False, "Run on the CPU even if there is a GPU.")
    seed: int = flag(42, "Seed of sampling, and of #N.", at_least=0, below=2**32)
    max_completion_length: int = flag(2048, "Most tokens in a completion.", at_least=1, alias="max_new_tokens")
    temperature: float | None = flag(
        None,
        "0 is greedy. Default: the model's generation config if that samples; else 0, or 1 for several completions.",
        at_least=0,
    )
    top_k: int | None = flag(None, "As in training. Default: the model's generation config.", at_least=-1)
    top_p: float | None = flag(None, "The same.", above=0, at_most=1)
    min_p: float | None = flag(None, "The same.", at_least=0, at_most=1)
    repetition_penalty: float | None = flag(None, "The same.", above=0)
    stop_words: list[str] = flag([], "Texts that end a completion. They stay part of it.")
    structured_outputs_regex: str | None = flag(None, "A regular expression that vLLM makes each completion match.")


@dataclass(kw_only=True)
class NeedlessInferFlags:
    """Accepted with a line in the log, because there is nothing to switch."""

    merge_lora: bool | None = flag(None, "The adapter is folded in where that is faster. `swift export` saves that.")
    model_type: str | None = flag(None, "The architecture is read from the checkpoint.")
    attn_impl: str | None = flag(None, "Attention runs on PyTorch's own kernels.")
    vllm_max_lora_rank: int | None = flag(None, "It follows from the adapter.")


@dataclass(kw_only=True)
class InferArguments(
    InferFlags,
    CheckpointArguments,
    RewardSourceFlags,
    RewardFlags,
    TurnFlags,
    VllmFlags,
    NeedlessInferFlags,
    metaclass=TakesAnyFlag,
):
    """The flags of `swift infer`, as keywords."""

    idle_rules = (
        *always_idle(NeedlessInferFlags),
        *REWARD_RULES,
        IdleRule(flag_names(VllmFlags), lambda args: not args.use_vllm, "--infer_backend is not vllm."),
        IdleRule("sampler_max_rows", lambda args: args.use_vllm, "vLLM has --vllm_max_num_seqs."),
        IdleRule("fast_kernels", lambda args: args.use_vllm, "vLLM has --vllm_enforce_eager."),
        IdleRule("vllm_enable_lora", lambda args: not args.adapters, "There is no adapter."),
        IdleRule("top_k top_p min_p", lambda args: args.temperature == 0, "--temperature 0 is greedy."),
        IdleRule("write_batch_size", lambda args: args.stream, "A streamed reply is written on its own."),
        IdleRule("val_dataset_sample columns strict", lambda args: not args.val_dataset, "There is no --val_dataset."),
        IdleRule(flag_names(RewardFlags), lambda args: not args.has_rewards, "There are no rewards."),
    )
    # As the code that is shared with training knows these.
    vllm_mode: ClassVar[str] = "colocate"
    world_size: ClassVar[int] = 1

    @property
    def use_vllm(self) -> bool:
        return self.infer_backend == "vllm"

    @property
    def has_rewards(self) -> bool:
        return bool(self.reward_funcs or self.reward_model or self.use_gym_env)

    def _resolve(self) -> None:
        CheckpointArguments._resolve(self)
        self._default(stream=not self.val_dataset, truncation_strategy="delete" if self.val_dataset else "left")
        self._default(**self.turn_defaults())
        if not self.multi_turn_scheduler:
            self._restore(self.saved_tool_flags, *self.saved_tool_flags)
        needs_rows = "reward_funcs reward_model num_generations tools multi_turn_scheduler *gym_env"
        for name in () if self.val_dataset else self.given(needs_rows):
            raise UserError(f"--{name} needs rows to work on. Give --val_dataset.")
        for name in self.given("num_generations tools multi_turn_scheduler *gym_env") if self.stream else ():
            raise UserError(f"--stream prints one reply at a time. Remove it, or --{name}.")
        if self.temperature == 0 and self.num_generations > 1:
            raise UserError("--temperature 0 gives one completion only. Raise it, or remove --num_generations.")
        if self.structured_outputs_regex and not self.use_vllm:
            raise UserError("The built-in sampler cannot follow --structured_outputs_regex. Give --infer_backend vllm.")


@dataclass(kw_only=True)
class ExportFlags:
    """Export."""

    merge_lora: bool = flag(False, "Fold the adapter into the model's weights. Required.")
    output_dir: str = flag(None, "The folder to write. Default: the checkpoint's, with -merged added.")
    exist_ok: bool = flag(False, "Replace an earlier export in that folder.")
    max_shard_size: str = flag("5GB", "The largest file of weights.")


@dataclass(kw_only=True)
class ExportArguments(ExportFlags, CheckpointArguments, metaclass=TakesAnyFlag):
    """The flags of `swift export`, as keywords."""

    use_cpu: ClassVar[bool] = True
    seed: ClassVar[int] = 0
    idle_rules = (IdleRule("columns strict max_length truncation_strategy", lambda args: True, "No rows are read."),)

    def _resolve(self) -> None:
        if self.given("quant_*"):
            raise UserError("`swift export` does not quantise. Merge first, and then use your quantiser's own tool.")
        CheckpointArguments._resolve(self)
        if not self.adapters:
            raise UserError("Give the LoRA checkpoint as --adapters. One from full tuning is a whole model already.")
        if not self.merge_lora:
            raise UserError("Give --merge_lora true, which is the one kind of export.")
        if not re.fullmatch(r"\d+(\.\d+)?[KMGT]B", self.max_shard_size, re.IGNORECASE):
            raise UserError(f"--max_shard_size takes a size such as 500MB or 5GB, but got {self.max_shard_size!r}.")
        self._default(output_dir=f"{os.path.abspath(self.adapters[0])}-merged")


@dataclass(kw_only=True)
class ReportArguments(CheckedFlags, metaclass=TakesAnyFlag):
    """The report."""

    runs: list[str] = flag([], "Run folders, which need no flag. An --output_dir means its newest.")
    output: str | None = flag(None, "The page to write. Default: report.html in the run's folder, or here for several.")

    @classmethod
    def from_command_line(cls, argv: Sequence[str]) -> Self:
        """Words that belong to no flag are runs, wherever they stand."""
        if config_path(argv):
            return super().from_command_line(argv)
        flags, runs = list[str](), list[str]()
        for words in split_at_flags(argv):
            if words[0] == "--runs" or words[0].startswith("--runs="):
                runs += name_and_value(words)[1]
                continue
            flag_length = 0 if not words[0].startswith("--") else 1 if "=" in words[0] else 2
            flags, runs = flags + words[:flag_length], runs + words[flag_length:]
        return super().from_command_line([*flags, "--runs", *runs] if runs else flags)

    def _resolve(self) -> None:
        if not self.runs:
            raise UserError("Name the runs: swift report RUN [RUN ...]")
        if self.output and not self.output.lower().endswith((".html", ".htm")):
            raise UserError(f"--output {self.output} must end in .html.")
