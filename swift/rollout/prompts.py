"""Rows to samples with tokenised prompts, within the length limits."""

from collections import Counter
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from swift.dataset.row_sets import RowSet, RowStream
from swift.dataset.rows import MAX_DROPPED_SHARE, REASONS_SHOWN, Malformed, Row
from swift.model.loading import shortest
from swift.rl_core.data import OnPolicySample
from swift.rl_core.pictures import Pictures
from swift.rl_core.requests import Messages, without_reply
from swift.rl_core.turns import list_trained_replies
from swift.template import Template
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

ROWS_TOKENISED = 64  # before a run starts
ROWS_WITH_IMAGES_TOKENISED = 8
RECHECK_FACTOR = 8  # a skipped share above the limit is confirmed on this many times the rows
MAX_STREAMED_MISSES = 100_000


class _Encoded(NamedTuple):
    """At full length."""

    prompt: list[int]
    reply: list[int]  # the dataset's own, if it is wanted
    teacher_prompt: list[int]  # empty if the teacher reads the same
    pictures: Pictures | None
    room: int  # to leave for the reply


@dataclass
class PromptEncoder:
    template: Template
    sample_class: type[OnPolicySample]
    truncation_strategy: str
    max_completion_length: int
    context_length: int | None = None
    with_teacher_view: bool = False
    expects_images: bool = False
    shared_out: Callable[..., list[Any]] = lambda rows, groups, work: work(rows)  # World's, for several processes
    sampler_length: int | None = None  # a shorter context for what is sampled, and not for a dataset's responses
    problems: Counter[str] = field(default_factory=Counter)  # rows, by the name of their metric
    is_checking: bool = False
    tolerance: float = 0.0  # the share of checked rows that may be unusable, and are then skipped
    max_overlong_share: float = MAX_DROPPED_SHARE  # of checked rows that may be skipped for their length
    loss_scale: str = "default"  # which trains earlier replies too, so that they must be checked
    samples_per_copy: ClassVar[int] = 1

    def groups(self, rows_by_id: Mapping[str, Row | Malformed], size: int, with_reply: bool) -> list[OnPolicySample]:
        """`size` samples of each row that can be used. `with_reply` keeps the dataset's own response."""
        rows = list(rows_by_id.values())
        singly = [[index] for index in range(len(rows))]
        encodings = self.shared_out(rows, singly, lambda own: [self._encoded(row, with_reply) for row in own])
        triples = zip(rows_by_id, rows, encodings, strict=True)
        return [sample for triple in triples for sample in self._samples(*triple, size, with_reply)]

    def group(self, row: Row | Malformed, prompt_id: str, size: int, with_reply: bool = False) -> list[OnPolicySample]:
        """The same for one row, in this process alone."""
        return self._samples(prompt_id, row, self._encoded(row, with_reply), size, with_reply)

    def _samples(
        self, prompt_id: str, row: Row | Malformed, encoded: _Encoded | str, size: int, with_reply: bool
    ) -> list[OnPolicySample]:
        if isinstance(row, Malformed):
            self._report("malformed_rows", f"{row.reason}, so it is skipped")
            return []
        if isinstance(encoded, str):
            if self.is_checking:
                raise UserError(f"{row.origin}: {encoded}.")
            self._report("rejected_rows", f"{row.origin} is skipped: {encoded}")  # stopping now would lose the run
            return []
        return self._copies(prompt_id, row, encoded, size, with_reply)

    def _copies(self, prompt_id: str, row: Row, encoded: _Encoded, size: int, with_reply: bool) -> list[OnPolicySample]:
        (prompt, reply, teacher_prompt, pictures, room), reader = encoded, self.template.picture_reader
        pictures = reader.adopt(pictures) if reader and pictures else None
        if row.get("teacher_prompt") and not (self.with_teacher_view or with_reply):
            advice = "none of the rows checked at the start had one. Give --teacher_model, or put such a row first"
            self._report("unused_teacher_prompt_rows", f"{row.origin} has a teacher_prompt that is not used: {advice}")
        messages, limit = row["messages"], self.limit(with_reply)
        truncate = partial(self._truncate, with_reply=with_reply, as_format1=row.as_format1)
        if limit is not None and len(prompt) + room > limit:
            own_row = self.sample_class.from_columns(row).to_template_dict()
            messages, prompt = truncate(own_row, prompt, room, limit, row.origin, "--max_length")
        if prompt and teacher_prompt and (limit := self.context_length):
            room = len(reply) or min(self.max_completion_length, (self.sampling_context or 0) - len(prompt))
            if len(teacher_prompt) + room > limit:
                (view := self.sample_class.from_columns(row)).build_teacher_view()
                names = f"The teacher's view of {row.origin}", "the context"
                view_row = view.to_teacher_template_dict()
                _, teacher_prompt = truncate(view_row, teacher_prompt, room, limit, *names)
                prompt = prompt if teacher_prompt else []
        if with_reply:  # earlier replies are trained in the truncated context, whereas rewards get whole messages
            row = Row(row | {"messages": messages}, row.origin)
        samples = [self.sample_class.from_columns(row) for _ in range(size if prompt else 0)]
        for index, sample in enumerate(samples):
            sample.prompt_id, sample.request_id, sample.row_origin = prompt_id, f"{prompt_id}/{index}", row.origin
            sample.prompt_token_ids, sample.response_token_ids = list(prompt), list(reply)
            sample.teacher_prompt_ids, sample.pictures = list(teacher_prompt), pictures
            if not with_reply:
                sample.messages = without_reply(sample.messages)
        return samples

    def _encoded(self, row: Row | Malformed, with_reply: bool) -> _Encoded | str:
        """Or the reason why it cannot be."""
        if isinstance(row, Malformed):
            return row.reason
        return f"it {lack}" if with_reply and (lack := self.lack(row)) else self._encoded_row(row, with_reply)

    def lack(self, row: Row) -> str | None:
        """Why the dataset's own response cannot be trained on, if it cannot."""
        if any(message.get("loss_scale", 1) != 1 for message in row["messages"]):
            return 'has a message with a loss_scale, which is not supported. To leave one out, give it "loss": false'
        return None if row["messages"][-1]["role"] == "assistant" else "has no response to train on. Add one"

    def _encoded_row(self, row: Row, with_reply: bool) -> _Encoded | str:
        template, sample = self.template, self.sample_class.from_columns(row)
        if sample.images and template.picture_reader and not self.expects_images:
            return "it has images, and none of the training rows checked at the start had any. Put such a row first"
        has_view = self.with_teacher_view and sample.build_teacher_view()
        try:
            template_row = sample.to_template_dict()
            prompt, pictures = template.encode_with_images(template_row, not with_reply)
            reply = template.encode_reply(template_row) if with_reply else []
            trains_earlier_replies = with_reply and self.loss_scale == "default"
            for end in list_trained_replies(row["messages"][:-1]) if trains_earlier_replies else ():
                template.split_dialogue(template_row | {"messages": row["messages"][:end]})
            view = template.encode_with_images(sample.to_teacher_template_dict(), not with_reply)[0] if has_view else []
        except UserError as error:
            return str(error)
        if template.picture_reader and template.picture_reader.token_id in reply:
            return "its response holds an image's placeholder"
        return _Encoded(prompt, reply, view, pictures, len(reply))

    def draw(self, stream: RowStream, prompts: int, size: int, with_reply: bool = False) -> list[OnPolicySample]:
        """The next groups. A row that cannot be used gives way to the one after it."""
        samples: list[OnPolicySample] = []
        # Any run of rows that is two epochs long has every row in it.
        misses, most_misses = 0, 2 * len(stream.rows) if isinstance(stream.rows, Sized) else MAX_STREAMED_MISSES
        while missing := prompts - len(samples) // (size * self.samples_per_copy):
            rows = {f"prompt-{stream.position + 1}": next(stream) for _ in range(missing)}
            samples += (found := self.groups(rows, size, with_reply))
            if (misses := 0 if found else misses + missing) >= most_misses:
                raise self._build_length_error("Every training row is too long")
        return samples

    def check(self, rows: RowSet, kind: str, with_reply: bool, advice: str = "") -> None:
        """Fails now on what would spoil the run later, as far as a sample of the rows shows it."""
        lacks = [(row.origin, self.lack(row)) for row in rows.sample()] if with_reply else []
        lacking = [f"{origin} {lack}{advice}." for origin, lack in lacks if lack]
        if len(lacking) > self.tolerance * len(lacks):
            raise UserError(lacking[0])
        checker = replace(self, is_checking=True, problems=Counter())
        row_count = ROWS_WITH_IMAGES_TOKENISED if self.expects_images else ROWS_TOKENISED
        tried = [*rows.sample(row_count)]
        if not any(row.get("images") for row in tried):
            tried += islice((row for row in rows.sample() if row.get("images")), 1)

        def list_skipped(checked: list[Row]) -> list[Row]:
            complete = (row for row in checked if not (with_reply and self.lack(row)))
            return [row for row in complete if not checker.group(row, "", 1, with_reply)]

        skipped = list_skipped(tried)
        if len(skipped) > self.max_overlong_share * len(tried) and len(tried) >= row_count:
            checker.problems.clear()
            skipped = list_skipped(tried := [*rows.sample(RECHECK_FACTOR * row_count)])
        if len(skipped) > self.max_overlong_share * len(tried):
            if len(skipped) == len(tried):
                raise self._build_length_error(f"Every {kind} row is too long")
            raise self._build_length_error(
                f"{len(skipped)} of {len(tried)} checked {kind} rows, such as {skipped[0].origin}, are too long, "
                "and no more than a tenth may be skipped"
            )
        if overlong := checker.problems["overlong_rows"]:
            get_logger().warning(
                "%d of %d checked %s rows are too long, for --truncation_strategy %s to deal with.",
                *(overlong, len(tried), kind, self.truncation_strategy),
            )

    @property
    def sampling_context(self) -> int | None:
        return shortest(self.context_length, self.sampler_length)

    def limit(self, with_reply: bool) -> int | None:
        context, wanted = self.context_length if with_reply else self.sampling_context, self.template.max_length
        if context is None:
            return wanted
        if with_reply:
            return min(wanted or context, context)
        return min(wanted or context - min(self.max_completion_length, context // 2), context - 1)

    def _truncate(
        self,
        row: Mapping[str, Any],
        prompt: list[int],
        room: int,
        limit: int,
        name: str,
        limit_name: str,
        with_reply: bool,
        as_format1: bool,
    ) -> tuple[Messages, list[int]]:
        """The messages and prompt ids that leave `room` tokens within `limit`. Both are empty if the row is skipped."""
        may_cut = self.truncation_strategy == "left" and room < limit and not row.get("images")
        cut: tuple[Messages, list[int]] | None
        if may_cut and as_format1:  # it removed the first tokens, and then trained the last reply only
            *earlier, last = row["messages"]
            cut = [*(message | {"loss": False} for message in earlier), last], prompt[room - limit :]
        else:
            cut = self.template.truncate(row, limit - room, not with_reply) if may_cut else None
        length = len(prompt)
        outcome = "its oldest user content is cut" if cut else "it is skipped"
        self._report("overlong_rows", f"{name} has {length + room} tokens, over {limit} ({limit_name}), so {outcome}")
        return cut or ([], [])

    def _build_length_error(self, problem: str) -> UserError:
        if self.truncation_strategy == "left":
            remedy = "shorten the system text or the responses, which --truncation_strategy left does not cut"
        else:
            remedy = "give --truncation_strategy left"
        return UserError(f"{problem}. Raise --max_length, lower --max_pixels, remove such rows, or {remedy}.")

    def _report(self, kind: str, message: str) -> None:
        self.problems[kind] += 1
        if self.problems[kind] <= REASONS_SHOWN and not self.is_checking:
            get_logger().warning("%s. The log counts these as %s.", message, kind)
