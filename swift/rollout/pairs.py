"""Rows of preferences to two samples each: the chosen reply's, then the rejected one's."""

from itertools import zip_longest
from typing import Any

from swift.dataset.forms import preference_dialogues
from swift.dataset.rows import Row
from swift.rl_core.data import OnPolicySample
from swift.rl_core.requests import Messages
from swift.rollout.prompts import PromptEncoder
from swift.utils.errors import UserError


class PairEncoder(PromptEncoder):
    samples_per_copy = 2

    def lack(self, row: Row) -> str | None:
        try:
            dialogues = preference_dialogues(row)
        except UserError as error:
            return str(error)
        return None if row.as_format1 else _find_prompt_mismatch(*dialogues)

    def _encoded_row(self, row: Row, with_reply: bool) -> Any:
        encode = super()._encoded_row
        dialogues = preference_dialogues(row)
        rows = [Row(row | {"messages": messages}, row.origin, row.as_format1) for messages in dialogues]
        sides: list[Any] = [encode(side, with_reply) for side in rows]
        if problem := next((side for side in sides if isinstance(side, str)), None):
            return problem
        if row.as_format1:
            room = max(side.room for side in sides)
            return [(own, side._replace(room=room)) for own, side in zip(rows, sides, strict=True)]
        length = max(len(side.prompt) + side.room for side in sides)  # so that both prompts lose the same tokens
        return [(own, side._replace(room=length - len(side.prompt))) for own, side in zip(rows, sides, strict=True)]

    def _copies(self, prompt_id: str, row: Row, encoded: Any, size: int, with_reply: bool) -> list[OnPolicySample]:
        samples: list[OnPolicySample] = []
        for side_row, side in encoded:
            if not (own := super()._copies(prompt_id, side_row, side, size, with_reply)):
                return []
            samples += own
        # Truncation may have removed the replies at which the dialogues diverge.
        is_usable = row.as_format1 or not _find_prompt_mismatch(samples[0].messages, samples[-1].messages)
        return samples if is_usable else []


def _find_prompt_mismatch(chosen: Messages, rejected: Messages) -> str | None:
    """The two dialogues must be equal up to a reply of the assistant."""
    for number, pair in enumerate(zip_longest(chosen, rejected, fillvalue=dict[str, Any]()), 1):
        first, second = ((message.get("role"), message.get("content", "").strip()) for message in pair)
        if first[0] == second[0] == "assistant":
            if pair[0] != pair[1]:
                return None
        elif first != second:
            return (
                f"has chosen and rejected dialogues that differ at message {number}, which is not a reply in both. "
                "Both must answer the same prompt"
            )
    return None
