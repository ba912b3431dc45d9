"""The flags that say which model a command loads and how it is prompted, and those that a checkpoint brings."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift.arguments.base import CheckedFlags
from swift.arguments.pipeline_flags import JobFlags, ModelFlags, PromptFlags
from swift.utils.errors import UserError, read_text
from swift.utils.flags import convert
from swift.utils.hub import split_hub
from swift.utils.logger import get_logger

ARGS_FILE = "args.json"
PROMPTING = ("system", "enable_thinking", "response_prefix", "agent_template", "max_pixels", "use_chat_template")
# Never plugins or --trust_remote_code: a checkpoint from elsewhere must not be able to run code.
_BASE_MODEL = ("model_revision", "config_overrides")
_TOOL_LIMITS = ("max_turns", "tool_timeout", "max_tool_result_length")
_QUANTISATION = ("quant_method", "quant_bits", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")


@dataclass(kw_only=True)
class ModelArguments(CheckedFlags, JobFlags, ModelFlags, PromptFlags):
    """What every command that loads a model with its template has."""

    system_text = None  # a checkpoint's own, which its --system may only have named
    chat_template = ""  # the one that an adapter was trained with

    def _resolve(self) -> None:
        wanted = {self.torch_dtype, "bfloat16" if self.bf16 else None, "float16" if self.fp16 else None} - {None}
        if len(wanted) > 1:
            raise UserError("--torch_dtype, --bf16 and --fp16 disagree. Give --torch_dtype alone.")
        self.torch_dtype = wanted.pop() if wanted else None
        for name in self.given("*adapters"):
            if len(getattr(self, name)) > 1:
                raise UserError(f"--{name} takes one folder.")
        if (self.quant_method or self.quant_bits is not None) and not (self.quant_method and self.quant_bits in (4, 8)):
            raise UserError("To quantise, give --quant_method bnb and --quant_bits 4 or 8.")

    def restore_prompting(self, folder: Path) -> None:
        """Take the prompting flags that were not given from this checkpoint."""
        if self.use_chat_template is False:  # the checkpoint's system text and options would need the template
            return
        saved = self._read_saved_args(folder)
        if self.adapters:
            if self.load_args and not self.template and (file := folder / "chat_template.jinja").is_file():
                self.chat_template = read_text(file)
            else:
                self._restore(saved, "template")
        self._restore(saved, *PROMPTING)
        self.system_text = None if self.given("system") else saved.get("system_text")
        self.system = None if self.system_text else self.system

    def _read_saved_args(self, folder: Path) -> dict[str, Any]:
        return _read(folder / ARGS_FILE) if self.load_args else {}

    def _restore(self, saved: dict[str, Any], *names: str) -> None:
        for name in names:
            if saved.get(name) is not None and not self.given(name):
                try:
                    setattr(self, name, convert(self.__dataclass_fields__[name], saved[name]))
                except UserError as error:
                    raise UserError(f"In the checkpoint's {ARGS_FILE}, {error} Or give --load_args false.") from error


@dataclass(kw_only=True)
class CheckpointArguments(ModelArguments):
    """Flags whose defaults are a checkpoint's."""

    base_fingerprint = None  # of the weights that the adapter was trained on

    def _resolve(self) -> None:
        self.model = self.model or ""
        if (Path(self.model) / "adapter_config.json").is_file() and self.model and not self.adapters:
            self.model, self.adapters = "", [self.model]
        if not (self.model or self.adapters):
            raise UserError("Give a checkpoint as --adapters, or a hub id or a folder as --model.")
        folder = Path([*self.adapters, self.model][0]).expanduser()
        saved = self._read_saved_args(folder)
        if self.adapters:
            check_adapter_folder(self.adapters[0])
            self._restore_base(saved, folder)
        self.restore_prompting(folder)
        self._restore(saved, *() if self.given("bf16 fp16") else ["torch_dtype"])
        self.base_fingerprint = saved.get("base_fingerprint")
        tools = saved.get("tool_names") or saved.get("tools")  # the first also has those that were passed in Python
        self.saved_tool_flags = {name: saved.get(name) for name in _TOOL_LIMITS} | {"tools": tools} if tools else {}
        ModelArguments._resolve(self)

    def _restore_base(self, saved: dict[str, Any], folder: Path) -> None:
        named = saved.get("model") or _read(folder / "adapter_config.json").get("base_model_name_or_path")
        path = saved.get("model_path")  # a relative --model meant the folder that training ran in
        if self.model in ("", named) or str(Path(self.model).resolve()) == path:
            self._restore(saved, *_BASE_MODEL, *_QUANTISATION)
        elif saved.get("base_fingerprint"):  # only a copy of the same weights will be accepted
            self._restore(saved, "config_overrides", *_QUANTISATION)
        elif unused := [name for name in (*_BASE_MODEL, "quant_method") if saved.get(name)]:
            get_logger().warning("--model is not the checkpoint's own, so its %s is not used.", " and ".join(unused))
        if named and saved.get("use_hf") is False and self.use_hf is None:
            named = "".join(split_hub(named, use_hf=False))
        self.model = self.model or (path if path and Path(path).is_dir() else named or "")
        if not self.model:
            raise UserError(f"{folder} does not name its base model. Give --model.")


def check_adapter_folder(folder: str) -> None:
    if not Path(folder, "adapter_config.json").is_file():
        inside = sorted(Path(folder).glob("checkpoint-*/adapter_config.json"), key=lambda path: path.stat().st_mtime)
        hint = f" Did you mean {inside[-1].parent}?" if inside else " A whole model is given as --model."
        raise UserError(f"{folder} is not a LoRA folder: it has no adapter_config.json.{hint}")


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(file))) if file.is_file() else {}
    except (json.JSONDecodeError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error}). Copy it again.") from error
