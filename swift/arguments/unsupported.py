"""ms-swift's flags that do not work here, so that they are refused with a reason and not taken for typos.

A value after `=` asks for what happens here anyway, and is accepted.
"""

from collections.abc import Sequence

_FLAGS_BY_REASON = {
    "a command line can be read by others. Set SWIFT_API_KEY instead.": "api_key",
    "to fit long sequences, use --gradient_checkpointing true, a lower --max_tokens_per_pass, and --deepspeed "
    "zero3_offload or --fsdp fsdp2_offload.": "sequence_parallel_size=1",
    "each process uses one device. To split a model, give NPROC_PER_NODE and --fsdp fsdp2 or "
    "--deepspeed zero3.": "device_map max_memory",
    "sample the teacher's responses once, save them as the dataset's, and give --lmbda 0.": "seq_kd=false",
    "merge the adapter into the reward model, and give that as --reward_model.": "reward_adapters",
    "pass the checkpoint as --adapters or --model to start from its weights alone.": "resume_only_model=false",
    "DPO takes one --loss_type, to which --rpo_alpha adds the supervised loss.": "loss_weights",
    "DPO's divergence is the reverse KL to a reference.": "f_divergence_type=reverse_kl reference_free=false",
    "judge the answers with `swift infer --reward_funcs`.": "metric predict_with_generate=false",
    "give the run's val_dataset.jsonl, or other rows, as --val_dataset.": "load_data_args=false",
    "there is no beam search. --temperature 0 is greedy.": "num_beams=1",
    "results hold text and rewards only.": "logprobs=false top_logprobs",
    "the weights are always written as safetensors.": "safe_serialization=true",
    "export merges LoRA only. Use the other tool's own command on the merged folder.": "push_to_hub=false "
    "to_ollama=false to_mcore=false to_hf=false",
}

# ms-swift's server takes these. Ours would pass over them, and the run would then have one turn.
TRAINER_FLAGS = ("multi_turn_scheduler", "gym_env", "use_gym_env", "max_turns", "external_plugins", "agent_template")

_ENTRIES = [(*entry.partition("="), reason) for reason, text in _FLAGS_BY_REASON.items() for entry in text.split()]
UNSUPPORTED_FLAGS = {name: reason for name, _, _, reason in _ENTRIES}
_HARMLESS_VALUES = {name: value for name, _, value, _ in _ENTRIES if value}
_SPELLINGS = {"false": ("no", "0"), "true": ("yes", "1", ""), "1": ("1.0",)}


def is_harmless(name: str, words: Sequence[str]) -> bool:
    value = _HARMLESS_VALUES.get(name)
    return value is not None and " ".join(words).lower() in (value, *_SPELLINGS.get(value, ()))
