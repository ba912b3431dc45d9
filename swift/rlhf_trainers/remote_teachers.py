"""Teachers on servers, of which a column picks one for each row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from swift.arguments import RLHFConfig
from swift.arguments.engine_flags import teacher_addresses
from swift.dataset.rows import Row
from swift.infer_engine.connection import Connection
from swift.infer_engine.pool import concurrently
from swift.infer_engine.remote_engine import RemoteScorer, connect_scorer
from swift.model.loading import shortest
from swift.rl_core.data import OnPolicySample
from swift.rl_core.packing import group_indices, in_order
from swift.rl_core.requests import ScoreRequest, Scores
from swift.rlhf_trainers.engines import check_remote_vocabulary
from swift.rlhf_trainers.utils import teacher_view
from swift.template import Template
from swift.utils.errors import UserError, did_you_mean

SEQUENCES_PER_CALL = 8
CALLS_AT_ONCE = 8


class RemoteTeachers:
    """Asked for the `top_k` likeliest tokens, which can be tempered here, or else for tempered sampled ones."""

    def __init__(self, args: RLHFConfig, top_k: int, rows: Iterable[Row]) -> None:
        assert args.teacher_model_server
        addresses = teacher_addresses(args.teacher_model_server)
        self._args, self._top_k, self._temperature = args, top_k, 1.0 if top_k else args.temperature
        self._urls = {"+".join(tags): url for url, tags in addresses}
        self._names_by_tag = {tag: "+".join(tags) for _, tags in addresses for tag in tags}
        self._servers: dict[str, RemoteScorer] = {}
        for row in rows:
            self.name_for(row, row.origin)

    def connect(self, template: Template) -> int | None:
        """Checks each teacher's tokenizer, and that it can answer what it will be asked. Returns the longest text."""
        for name, url in self._urls.items():
            server = self._servers[name] = connect_scorer(Connection(url, "teacher", self._args))
            check_remote_vocabulary(server, template)
            try:
                server.score([ScoreRequest((1, 2), 1)], self._top_k, self._temperature)
            except UserError as error:
                advice = (
                    f" It must allow --gkd_logits_topk {self._top_k}: see its --max-logprobs." if self._top_k else ""
                )
                raise UserError(f"{error}{advice}") from error
        lengths = [server.context_length - 1 for server in self._servers.values() if server.context_length]
        return shortest(*lengths)  # less one, because vLLM insists on sampling a token

    @property
    def eos_token_ids(self) -> list[set[int] | None]:
        """Of each server, after `connect`."""
        return [server.eos_token_ids for server in self._servers.values()]

    def name_for(self, columns: Mapping[str, Any], origin: str) -> str:
        key, known = self._args.teacher_tag_key, self._names_by_tag
        if known and (tag := str(columns.get(key))) not in known:
            raise UserError(
                f"{origin} has {key} {tag!r}, which is no teacher's tag.{did_you_mean(tag, known)} Add it to "
                "--teacher_model_server, or give another --teacher_tag_key."
            )
        return known[tag] if known else ""

    def score(self, samples: Sequence[OnPolicySample]) -> list[Scores]:
        """Of each sample's response, as its teacher's view has it."""
        calls = [
            members[start : start + SEQUENCES_PER_CALL]
            for members in group_indices([sample.teacher_name for sample in samples])
            for start in range(0, len(members), SEQUENCES_PER_CALL)
        ]

        def ask(indices: list[int]) -> list[Scores]:
            views = [teacher_view(samples[index]).sequences for index in indices]
            server = self._servers[samples[indices[0]].teacher_name]
            answers = iter(
                server.score([_request(one) for own in views for one in own], self._top_k, self._temperature)
            )
            return [_of_trained_tokens(own, answers) for own in views]

        return in_order(calls, concurrently(ask, calls, CALLS_AT_ONCE))


def _request(sequence: OnPolicySample) -> ScoreRequest:
    assert sequence.encoded
    ids = sequence.encoded["input_ids"]
    return ScoreRequest(tuple(ids), int(min(sequence.trained_positions, default=len(ids) - 1)))


def _of_trained_tokens(sequences: list[OnPolicySample], answers: Iterator[Scores]) -> Scores:
    """A server also scores what lies between the turns."""
    parts = [[values[one.trained_positions - _request(one).start] for values in next(answers)] for one in sequences]
    return Scores(*map(np.concatenate, zip(*parts, strict=True)))
