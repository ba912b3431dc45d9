"""`--truncation_strategy left`: a dialogue loses its oldest user content, and keeps its system text and markup."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from swift.rl_core.requests import Messages

if TYPE_CHECKING:
    from swift.template.template import Template


def truncate_messages(
    template: "Template", messages: Messages, limit: int, encode: Callable[[Messages], list[int]]
) -> tuple[Messages, list[int]] | None:
    """The messages and their ids, within `limit` tokens. None if nothing of the last user message would be left."""
    messages = list(messages)
    while (excess := len(ids := encode(messages)) - limit) > 0:
        if not (user_indices := [index for index, message in enumerate(messages) if message["role"] == "user"]):
            return None
        oldest, content = user_indices[0], messages[user_indices[0]]["content"]
        start, stop = template.markup.find_user_content(content)
        # A token may hold part of a character, so the decoded text gives only the length to keep.
        kept = template.decode(template.tokenize(content[start:stop])[excess:]).lstrip("\ufffd")
        cut_index = max(start + 1, stop - len(kept))
        if content[cut_index:stop].strip():
            messages[oldest] = messages[oldest] | {"content": content[:start] + content[cut_index:]}
        elif len(user_indices) > 1:  # the replies go with their question
            exchange = slice(oldest, user_indices[1])
            messages[exchange] = [message for message in messages[exchange] if message["role"] == "system"]
        else:
            return None
    return messages, ids
