"""What each family needs beyond the common settings to be tiny. Windows are shorter than the prompts."""

from typing import NamedTuple

import transformers

_MIXED_WINDOWS = {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_HYBRID = {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _MULTIMODAL_ROPE | {"partial_rotary_factor": 1.0},
}
TEXT = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 16,
        "kv_lora_rank": 8,
        "q_lora_rank": 12,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
    "mistral": {"sliding_window": 5},
    "gemma2": _MIXED_WINDOWS | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.2},
    "gemma3_text": _MIXED_WINDOWS,
    "gpt_oss": _MIXED_WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": {"sliding_window": 5},
    "gpt2": {},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
    "qwen3_5_text": _HYBRID,
    "qwen3_next": {name: value for name, value in _HYBRID.items() if name != "rope_parameters"}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 16,
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    # The language models of the families below.
    "qwen2_5_vl": {"rope_parameters": _MULTIMODAL_ROPE},
    "qwen3_vl": {"head_dim": 8, "rope_parameters": _MULTIMODAL_ROPE},
    "qwen3_5": _HYBRID,
    "gemma3": _MIXED_WINDOWS,
}


class Seeing(NamedTuple):
    tower: dict
    tokens: dict  # by the names that the processor looks for
    placeholder: str
    processor: str
    image_processor: str
    image_options: dict
    options: dict


def _qwen(processor, **tower):
    tokens = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>", "video_token": "<|video_pad|>"}
    tower |= {"depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 32}
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    return Seeing(tower, tokens, "<|vision_start|><|image_pad|>", processor, "Qwen2VLImageProcessorPil", sizes, {})


_SIGLIP = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
VISION = {
    "qwen2_5_vl": _qwen("Qwen2_5_VLProcessor", window_size=16, fullatt_block_indexes=[1]),
    "qwen3_vl": _qwen("Qwen3VLProcessor", deepstack_visual_indexes=[0], num_position_embeddings=16),
    "qwen3_5": _qwen("Qwen3VLProcessor", num_position_embeddings=16),
    "idefics3": Seeing(
        _SIGLIP,
        {"image_token": "<image>"},
        "<image>",
        "Idefics3Processor",
        "Idefics3ImageProcessorPil",
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        {"image_seq_len": 4},
    ),
    "gemma3": Seeing(
        _SIGLIP,
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
        "Gemma3Processor",
        "Gemma3ImageProcessorPil",
        {"size": {"height": 16, "width": 16}},
        {"image_seq_length": 4},
    ),
}
_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def vision_settings(family, tokenizer, overrides):
    seeing = VISION[family]
    tower = {"hidden_size": 16, "intermediate_size": 24, "initializer_range": 0.2} | seeing.tower | overrides
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in seeing.tokens.items()}
    return ids | {"vision_config": tower, "pad_token_id": 0, "initializer_range": 0.2, "mm_tokens_per_image": 4}


def processor(family, tokenizer):
    seeing = VISION[family]
    kind = getattr(transformers, seeing.processor)
    # Without its part for videos, which would need torchvision.
    kind = type(kind.__name__, (kind,), {"get_attributes": staticmethod(lambda: ["image_processor", "tokenizer"])})
    images = getattr(transformers, seeing.image_processor)(**seeing.image_options)
    return kind(images, tokenizer, chat_template=_CHAT.replace("PLACEHOLDER", seeing.placeholder), **seeing.options)
