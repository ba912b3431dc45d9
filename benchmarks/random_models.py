"""Model shapes, and a tokenizer with one word for each id, for benchmarks that need no network."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
# SmolLM2's and Qwen2.5's. The 7B head has the 0.5B's width, because TRL distils only between equal widths.
SHAPES = {
    "tiny": (2048, 32, 48, 2, 4, 2),
    "135M": (49152, 576, 1536, 30, 9, 3),
    "0.5B": (151936, 896, 4864, 24, 14, 2),
    "7B": (151936, 3584, 18944, 28, 28, 4),
}


def get_config_values(size: str) -> dict[str, int]:
    return dict(zip(FIELDS.split(), SHAPES[size], strict=True)) | {"tie_word_embeddings": size != "7B"}


def create_tokenizer(word_count: int, eos_id: int) -> PreTrainedTokenizerFast:
    """Word `wN` has id N. The chat template is the first message as it stands."""
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(word_count)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"chat_template": "{{ messages[0].content }}", "pad_token": "w0", "eos_token": f"w{eos_id}"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special)
