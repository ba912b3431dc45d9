"""The prompts of a dialogue's turns: what the template writes, with the sampled ids wherever it keeps their text."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from typing import Any, NamedTuple

from swift.rl_core.pictures import Pictures
from swift.rl_core.requests import without_stop
from swift.rl_core.tree import common_prefix_length
from swift.template.template import Template
from swift.utils.errors import UserError

LEAD_TOKENS = 4  # decoded before a reply, because some tokenizers drop a space at the very start


class _Piece(NamedTuple):
    text: str
    ids: list[int]
    bare_ids: list[int]  # with one placeholder for each image
    lead: list[int] | None = None  # only for sampled text: the ids before it
    images: int = 0


class Transcript:
    def __init__(self, template: Template) -> None:
        self._template, self._pieces = template, list[_Piece]()
        self._end = "" if template.end_of_turn_id is None else template.decode([template.end_of_turn_id])
        self._images: list[Any] = []
        self.pictures: Pictures | None = None

    @property
    def ids(self) -> list[int]:
        return [token for piece in self._pieces for token in piece.ids]

    @property
    def bare_ids(self) -> list[int]:
        return [token for piece in self._pieces for token in piece.bare_ids]

    @property
    def written_last(self) -> list[int]:
        """What the template has written since the last reply."""
        return self._pieces[-1].ids

    def add_reply(self, ids: list[int]) -> None:
        """Without its stop token, which the template writes."""
        lead = self.ids[-LEAD_TOKENS:]
        self._pieces.append(_Piece(self._decoded(lead, ids), ids, ids, lead))

    def follow(self, row: Mapping[str, Any]) -> None:
        """Becomes the prompt for this row's next reply."""
        text, images = self._template.render_next(row), list(row.get("images", ()))
        have_changed = images[: len(self._images)] != self._images
        earlier, self._pieces, place, is_in_step = self._pieces, [], 0, True
        for piece in earlier:
            if piece.lead is None:
                is_in_step = is_in_step and text.startswith(piece.text, place) and not (piece.images and have_changed)
                found = (place, piece) if is_in_step else None
            else:
                found = self._find_reply(piece, text, place, is_in_step)
                is_in_step = bool(found)
            if found:
                self._add_written(text[place : found[0]], images)
                self._pieces.append(found[1])
                place = found[0] + len(found[1].text)
        self._add_written(text[place:], images)
        if images != self._images:
            self.pictures = self._template.encode_with_images(row, True)[1]
        self._images = images

    def _add_written(self, text: str, images: list[Any]) -> None:
        reader, bare_ids = self._template.picture_reader, self._template.tokenize(text)
        if reader and images and (count := text.count(reader.processor.image_token)):
            first = sum(piece.images for piece in self._pieces)
            ids = reader.encode(text, images[first : first + count]).token_ids
            self._pieces.append(_Piece(text, ids, bare_ids, images=count))
        elif text:
            self._pieces.append(_Piece(text, bare_ids, bare_ids))

    def _find_reply(self, reply: _Piece, text: str, place: int, is_in_step: bool) -> tuple[int, _Piece] | None:
        """Where the text has the reply, or what is left of it: trimmed, without its thinking, or cut short."""
        turn_end = end if self._end and (end := text.find(self._end, place)) >= 0 else len(text)
        if is_in_step and text.startswith(reply.text, place, turn_end):
            return place, reply
        limit = turn_end + len(self._end) if is_in_step else len(text)
        for kept in filter(None, (reply.text.strip(), reply.text.rpartition("</think>")[2].strip())):
            pattern = re.compile(rf"(?<!\w){re.escape(kept)}(?=\s*{re.escape(self._end)})")
            if match := pattern.search(text, place, limit):
                start = reply.text.rindex(kept)
                offset, part = self._part(reply, start, start + len(kept))
                return match.start() + offset - start, part
        if is_in_step and (length := common_prefix_length(reply.text, text[place:turn_end])):
            return place, self._part(reply, 0, length)[1]
        return None

    def _part(self, reply: _Piece, start: int, stop: int) -> tuple[int, _Piece]:
        """The reply's tokens that lie wholly within these characters, and the character at which they begin."""
        lead, counts = reply.lead or [], range(len(reply.ids) + 1)

        def offset(count: int) -> int:
            return len(self._decoded(lead, reply.ids[:count]))

        def is_clean(count: int) -> bool:  # a token may hold part of a character
            return reply.text.startswith(self._decoded(lead, reply.ids[:count]))

        first = bisect_right(counts, offset(bisect_left(counts, start, key=offset)), key=offset) - 1 if start else 0
        last = next(filter(is_clean, counts[: bisect_right(counts, stop, key=offset)][::-1]))
        first = next(filter(is_clean, counts[first:last]), last)
        if first == last:
            return start, _Piece("", [], [], lead)
        ids, before = reply.ids[first:last], (lead + reply.ids[:first])[-LEAD_TOKENS:]
        return offset(first), _Piece(reply.text[offset(first) : offset(last)], ids, ids, before)

    def _decoded(self, lead: list[int], ids: list[int]) -> str:
        return self._template.decode(lead + ids)[len(self._template.decode(lead)) :]


def check_turn_separators(template: Template) -> None:
    """Joining ids turn by turn must give what tokenising the template's whole dialogue gives."""
    transcript, messages = Transcript(template), list[dict[str, Any]]()
    for question in ("What is one and one?", "And two and two?", "Thank you."):
        row = {"messages": (messages := [*messages, {"role": "user", "content": question}])}
        try:
            transcript.follow(row)
        except UserError as error:
            raise UserError(
                f"Several turns need a chat template that takes replies as they are written, but {error}"
            ) from error
        # A reply's first token may be one that the prompt's last would have joined, so ids are compared after that.
        ids, expected, written = transcript.ids, template.encode_prompt(row), transcript.written_last
        if template.decode(ids) != template.decode(expected) or expected[-len(written) :] != written:
            ours, theirs = (template.tokenizer.convert_ids_to_tokens(own[-40:]) for own in (ids, expected))
            raise UserError(
                f"This chat template and tokenizer cannot be followed turn by turn: joining turns gives {ours}, and "
                f"the whole dialogue {theirs}. Use a template whose turns end in a special token."
            )
        reply = template.encode_reply({"messages": [*messages, {"role": "assistant", "content": "Let me see"}]})
        reply = without_stop(reply, template.stop_ids)
        messages = [*messages, {"role": "assistant", "content": template.decode_reply(transcript.ids, reply)}]
        transcript.add_reply(reply)
