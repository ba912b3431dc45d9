"""Which rows `--split_dataset_ratio` holds out for validation."""

from collections import Counter
from collections.abc import Hashable, Sequence

from swift.dataset.rows import Malformed, Row
from swift.utils.errors import UserError


def hash_prompt(row: Row | Malformed) -> int:
    """Equal for rows that differ only in replies and tool results. An environment builds its prompt from env_config."""
    if isinstance(row, Malformed):
        return hash(row.reason)
    texts = [message["content"].strip() for message in row["messages"] if message["role"] in ("system", "user")]
    images = [tuple(one.values()) if isinstance(one, dict) else one.tobytes() for one in row.get("images") or ()]
    return hash((*texts, *images, repr(row.get("tools") or None), repr(row.get("env_config"))))


def count_validation_rows(name: str, row_count: int, ratio: float) -> int:
    validation_count = max(1, int(row_count * ratio)) if ratio else 0
    if validation_count >= row_count:
        raise UserError(f"{name} leaves no rows to train on. Give more rows, or lower --split_dataset_ratio.")
    return validation_count


def assign_prompts(prompts: Sequence[Hashable], validation_count: int, is_held_out: dict[Hashable, bool]) -> None:
    """Adds the new `prompts` to `is_held_out`, holding out the first whose copies fit within `validation_count`.

    The mapping is shared by a run's datasets, which may have prompts in common.
    """
    copy_counts = Counter(prompt for prompt in prompts if prompt not in is_held_out)
    remaining = validation_count - sum(is_held_out.get(prompt, False) for prompt in prompts)
    for prompt, copy_count in copy_counts.items():
        is_held_out[prompt] = copy_count <= remaining
        remaining -= copy_count * is_held_out[prompt]
    if copy_counts and remaining == validation_count:
        is_held_out[min(copy_counts, key=copy_counts.__getitem__)] = True
