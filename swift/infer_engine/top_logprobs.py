"""vLLM's prompt log-probs, in its process or over HTTP, as arrays."""

from collections.abc import Mapping, Sequence

import numpy as np

from swift.rl_core.requests import ScoreRequest, Scores
from swift.utils.errors import UserError


def as_scores(request: ScoreRequest, by_position: Sequence[Mapping[int, float]], top_k: int) -> Scores:
    """Each position has its own token, and the `top_k` likeliest whether or not that is among them."""
    tokens = request.token_ids[request.start :]
    if len(tokens) != len(by_position) or any(
        t not in at or len(at) < top_k for t, at in zip(tokens, by_position, strict=True)
    ):
        raise UserError("The log-probs that came back are not those of the token ids that were sent.")
    top_ids = [sorted(at, key=at.__getitem__, reverse=True)[:top_k] for at in by_position]
    return Scores(
        np.array([at[token] for token, at in zip(tokens, by_position, strict=True)], dtype=np.float32),
        np.array(top_ids, dtype=np.int64),
        np.array([[at[i] for i in ids] for ids, at in zip(top_ids, by_position, strict=True)], dtype=np.float32),
    )
