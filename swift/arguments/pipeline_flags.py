"""The flags from which `swift rlhf` builds the models, the template and the data that a trainer is given."""

from dataclasses import dataclass
from typing import Any

from swift.utils.flags import flag


@dataclass(kw_only=True)
class KindFlags:
    """The objective."""

    rlhf_type: str = flag(
        None,
        "Learn from rewards (grpo), a teacher (gkd) or preferences (dpo). Default: dpo.",
        choices=("grpo", "gkd", "dpo"),
    )


@dataclass(kw_only=True)
class JobFlags:
    """The job."""

    model: str = flag(None, "A hub id or a folder. Required, unless a checkpoint that is used for inference names it.")
    adapters: list[str] = flag([], "A LoRA folder on top of it. Training starts from that, in place of a new adapter.")
    load_args: bool = flag(
        True,
        "Take the prompting from the args.json of the checkpoint that is given as --adapters or --model. Inference and "
        "export also take the base model, its type and its quantisation from it.",
    )
    external_plugins: list[str] = flag(
        [], "Python files to import, which register rewards, datasets and callbacks.", alias="custom_register_path"
    )
    use_hf: bool | None = flag(None, "false makes ids mean ModelScope, as USE_HF=0 does. Default: Hugging Face.")
    ignore_args_error: bool = flag(False, "Warn about unknown flags instead of stopping.")


@dataclass(kw_only=True)
class RewardSourceFlags:
    """Where rewards come from."""

    reward_funcs: list[str] = flag(
        [],
        "accuracy, format, react_format, cosine, repetition, soft_overlong, toolbench, or names that a plugin has put "
        "in orms.",
    )
    reward_model: list[str] = flag([], "Classifiers or judges that score completions: ids or folders.")
    reward_template: list[str] = flag([], "--template for each reward model, where its tokenizer has none.")


@dataclass(kw_only=True)
class TeacherFlags:
    """The teacher."""

    teacher_model: str | None = flag(
        None,
        "An id or a folder, with the student's vocabulary. Under LoRA, --model here means its adapter-free base. "
        "Default: the student itself, reading the teacher_prompt column.",
    )
    teacher_model_revision: str | None = flag(None, "The branch, tag or commit of --teacher_model on the hub.")
    teacher_adapters: list[str] = flag([], "A LoRA folder on top of --teacher_model, or else of --model.")


@dataclass(kw_only=True)
class ReferenceFlags:
    """The reference of GRPO and DPO."""

    ref_model: str | None = flag(
        None, "An id or a folder. Default: the policy as training starts, with its --adapters."
    )
    ref_adapters: list[str] = flag([], "A LoRA folder that, on top of --model, is the reference.")


@dataclass(kw_only=True)
class ModelFlags:
    """Model."""

    model_revision: str | None = flag(None, "The branch, tag or commit of --model on the hub.")
    trust_remote_code: bool = flag(False, "Run the Python files that come with a model, for every model of the run.")
    config_overrides: dict[str, Any] | None = flag(None, "JSON of values that replace those in --model's config.json.")
    torch_dtype: str | None = flag(
        None,
        "Type of the arithmetic and of frozen weights. Default: the checkpoint's, or float32 where that is slow.",
        choices=("bfloat16", "float16", "float32"),
    )
    bf16: bool = flag(False, "true is --torch_dtype bfloat16.")
    fp16: bool = flag(False, "true is --torch_dtype float16.")
    quant_method: str | None = flag(
        None, "Quantise frozen weights as they load, with the bnb extra. It needs LoRA.", choices=("bnb",)
    )
    quant_bits: int | None = flag(None, "4 or 8.")
    bnb_4bit_quant_type: str = flag("nf4", "The 4-bit number format.", choices=("nf4", "fp4"))
    bnb_4bit_use_double_quant: bool = flag(True, "Quantise the 4-bit blocks' scales too.")


@dataclass(kw_only=True)
class TunerFlags:
    """What is trained."""

    tuner_type: str = flag("lora", "A LoRA adapter, or all weights.", choices=("lora", "full"), alias="train_type")
    freeze_vit: bool = flag(True, "Leave a vision-language model's vision tower as it is.")
    freeze_aligner: bool = flag(True, "Leave the layers between that tower and the language model as they are.")
    freeze_llm: bool = flag(False, "Leave its language model as it is.")
    new_special_tokens: list[str] = flag(
        [], "Tokens to add, or .txt files of them. Under LoRA, the embedding and the output layer are then trained too."
    )


@dataclass(kw_only=True)
class LoraFlags:
    """A new LoRA adapter."""

    lora_rank: int = flag(8, "Rank of the update to each matrix.", at_least=1)
    lora_alpha: int = flag(32, "The update is scaled by lora_alpha / lora_rank.", at_least=1)
    lora_dropout: float | None = flag(None, "SFT: dropout of the adapter's inputs. Default: 0.05.", at_least=0, below=1)
    target_modules: list[str] = flag(["all-linear"], "Modules to adapt. all-linear is all but the output head.")
    target_regex: str | None = flag(None, "A regular expression for the modules' full names, in place of that.")
    modules_to_save: list[str] = flag([], "Modules to train in full and save with the adapter.")
    use_rslora: bool = flag(False, "Scale the update by lora_alpha / sqrt(lora_rank).")
    use_dora: bool = flag(False, "Also learn each output's magnitude (DoRA). It is slower.")


@dataclass(kw_only=True)
class DataFlags:
    """Training data."""

    dataset: list[str] = flag(
        [], "Files (JSONL, JSON, CSV, Parquet, text), folders or hub ids, each as NAME[:subset][#rows]. Required."
    )
    val_dataset: list[str] = flag([], "Validation data, written like --dataset.")
    streaming: bool = flag(False, "Read --dataset as it is used, not first. It needs --max_steps.")
    split_dataset_ratio: float = flag(0.0, "Share of each dataset to set aside for validation.", at_least=0, below=1)


@dataclass(kw_only=True)
class ChordDataFlags:
    """CHORD's data."""

    chord_sft_dataset: list[str] = flag([], "Supervised rows that CHORD mixes into GRPO, written like --dataset.")


@dataclass(kw_only=True)
class PromptFlags:
    """Rows and prompts."""

    columns: dict[str, str] | None = flag(None, 'JSON that renames columns first, such as {"answer": "solution"}.')
    strict: bool = flag(False, "Stop at a malformed row instead of dropping and counting it.")
    template: str | None = flag(
        None, "For a tokenizer with no chat template: chatml (or qwen...), default, or a .jinja file."
    )
    use_chat_template: bool | None = flag(
        None, "false makes a prompt the text of its one user message, as it is. Default: true, or the checkpoint's."
    )
    system: str | None = flag(None, "System text for rows that have none: text, with \\n for newlines, or a .txt file.")
    enable_thinking: bool | None = flag(None, "Passed to chat templates that have this switch.")
    agent_template: str | None = flag(
        None,
        "Write tools in ReAct's plain text. Default: the chat template's own form.",
        choices=("react_grpo", "hermes"),
    )
    response_prefix: str | None = flag(None, "Text that each completion starts with. It is not trained on.")
    max_pixels: int | None = flag(
        None, "Shrink larger images to this many pixels. Default: MAX_PIXELS, or by IMAGE_MAX_TOKEN_NUM.", at_least=1
    )
    max_length: int | None = flag(
        None,
        "Most tokens in a prompt, or in a prompt with its dataset response. Default: what the context has room for.",
        at_least=1,
    )
    truncation_strategy: str = flag(
        None,
        "Cut a longer prompt's oldest user content, or skip its row. Default: left for GRPO and a chat, else delete.",
        choices=("left", "delete"),
    )


@dataclass(kw_only=True)
class NeedlessFlags:
    """Accepted with a line in the log, because there is nothing to switch."""

    model_type: str | None = flag(None, "The architecture is read from the checkpoint.")
    teacher_model_type: str | None = flag(None, "The teacher's architecture is read from its checkpoint.")
    reward_model_type: list[str] = flag([], "A reward model's architecture is read from its checkpoint.")
    attn_impl: str | None = flag(None, "Attention runs on the prefix tree's kernels.")
    check_model: bool | None = flag(None, "The hub's library checks cached files itself.")
    padding_free: bool | None = flag(None, "Batches are always packed without padding.")
    packing: bool | None = flag(None, "Batches are always packed.")
    use_liger_kernel: bool | None = flag(None, "The loss is always computed in chunks, never on all logits at once.")
    per_device_eval_batch_size: int | None = flag(None, "Evaluation is batched by the sampler and the token budget.")
    move_model_batches: int | None = flag(None, "Weights are always synced a layer at a time.")
    vllm_server_group_port: list[int] = flag([], "Weights travel over the server's HTTP port.")
    vllm_server_pass_dataset: bool | None = flag(None, "A server needs only token ids.")
    ddp_find_unused_parameters: bool | None = flag(None, "Gradients are summed once a step, used or not.")
    dataset_num_proc: int | None = flag(None, "Rows are tokenised as they are drawn.")
    lazy_tokenize: bool | None = flag(None, "Rows are tokenised as they are drawn.")
    group_by_length: bool | None = flag(None, "Batches have no padding to save.")
    dataloader_num_workers: int | None = flag(None, "Rows are drawn in the training process.")
    dataloader_drop_last: bool | None = flag(None, "An epoch's last rows share a batch with the next epoch's first.")
    load_from_cache_file: bool | None = flag(None, "There is no cache of preprocessed rows.")
