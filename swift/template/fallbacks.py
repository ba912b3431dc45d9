"""Chat templates for base models whose tokenizer has none."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from swift.utils.errors import UserError, read_text

_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' ~ m.content ~ '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)
_DEFAULT = (
    "{{ bos_token or '' }}{% for m in messages %}{{ '### ' ~ m.role | capitalize ~ ':\\n' ~ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt else '' }}"
)


def fallback_template(name: str | None, tokenizer: PreTrainedTokenizerBase) -> str:
    if name == "default":
        return _DEFAULT
    if name and name.endswith(".jinja"):
        return read_text(Path(name))
    if name and (name == "chatml" or name.startswith("qwen")):
        if "<|im_end|>" not in tokenizer.get_vocab():
            raise UserError(
                f"--template {name} needs a <|im_end|> token, which this model lacks. Use --template default."
            )
        return _CHATML
    raise UserError(
        f"{tokenizer.name_or_path} has no chat template. Give --template (for a reward model, --reward_template): "
        "chatml, default, or a .jinja file."
    )
