"""All the flags of `swift sft` and `swift rlhf`."""

from dataclasses import dataclass
from pathlib import Path

from swift.arguments import pipeline_flags
from swift.arguments.base import TakesAnyFlag
from swift.arguments.configs import DPOConfig, GKDConfig, GRPOConfig, SftConfig, TrainerConfig
from swift.arguments.model import ModelArguments
from swift.utils.errors import UserError, read_text

SFT_LORA_DROPOUT = 0.05
_CONFIGS: dict[str, type[TrainerConfig]] = {"grpo": GRPOConfig, "gkd": GKDConfig, "dpo": DPOConfig}


@dataclass(kw_only=True)
class TrainingArguments(
    ModelArguments, pipeline_flags.TunerFlags, pipeline_flags.LoraFlags, pipeline_flags.DataFlags, TrainerConfig
):
    """What the two commands share."""

    def read_new_special_tokens(self) -> list[str]:
        return [
            token
            for value in self.new_special_tokens
            for token in (read_text(Path(value).expanduser()).split() if value.endswith(".txt") else [value])
        ]

    def _resolve_as(self, config: type[TrainerConfig]) -> None:
        for name in ("model", "dataset"):
            if not getattr(self, name):
                raise UserError(f"--{name} is required. {self.__dataclass_fields__[name].metadata['help']}")
        self._default(output_dir=f"output/{Path(self.model).name}")
        config._resolve(self)
        ModelArguments._resolve(self)
        for name in self.given("adapters ref_adapters") if self.tuner_type == "full" else ():
            raise UserError(f"--{name} needs --tuner_type lora. For full tuning, merge the adapter into --model.")
        if self.quant_method and self.tuner_type == "full":
            raise UserError("Quantised weights cannot be trained. Give --tuner_type lora, or remove --quant_method.")
        if self.quant_method and (self.shards_weights or self.shards_teacher):
            raise UserError("Quantised weights cannot be sharded. Give --deepspeed zero2, or remove --quant_method.")
        if not all(token.strip() for token in self.new_special_tokens):
            raise UserError("--new_special_tokens has an empty token. Remove it.")
        if self.streaming and self.max_steps < 0:
            raise UserError("--streaming needs --max_steps, because the number of rows is not known.")


@dataclass(kw_only=True)
class SftArguments(TrainingArguments, SftConfig, pipeline_flags.NeedlessFlags, metaclass=TakesAnyFlag):
    """The flags of `swift sft`, as keywords. It also serves as the trainer's config."""

    def _resolve(self) -> None:
        self._default(truncation_strategy="delete", lora_dropout=SFT_LORA_DROPOUT)
        self._resolve_as(SftConfig)


@dataclass(kw_only=True)
class RLHFArguments(
    pipeline_flags.KindFlags,
    TrainingArguments,
    pipeline_flags.RewardSourceFlags,
    pipeline_flags.TeacherFlags,
    pipeline_flags.ReferenceFlags,
    pipeline_flags.ChordDataFlags,
    GRPOConfig,
    GKDConfig,
    DPOConfig,
    pipeline_flags.NeedlessFlags,
    metaclass=TakesAnyFlag,
):
    """The flags of `swift rlhf`, as keywords. It also serves as each trainer's config."""

    def _resolve(self) -> None:
        for name in () if self.rlhf_type else self.given("reward_funcs reward_model teacher_model* *gym_env"):
            raise UserError(f"--{name} needs --rlhf_type grpo or gkd. The default is dpo.")
        self._default(rlhf_type="dpo")
        self._default(truncation_strategy="left" if self.rlhf_type == "grpo" else "delete")
        self._resolve_as(_CONFIGS[self.rlhf_type])
        if self.ref_model and self.ref_adapters:
            raise UserError("Give --ref_model or --ref_adapters, not both.")
        if self.teacher_adapters:
            self._default(teacher_model=self.model)
