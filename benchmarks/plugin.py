"""Registers the instruments with swift-rlhf or ms-swift, whichever loads this file."""

from instruments import FEEDBACK, Stopwatch, spread

from swift.callbacks import callbacks_map
from swift.rewards import ORM, orms
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns


class Spread(ORM):
    def __call__(self, completions, **kwargs):
        return spread(completions)


class Feedback(MultiTurnScheduler):
    """Always takes --max_turns turns."""

    def check_finished(self, infer_request, response_choice, current_turn):
        return current_turn >= self.max_turns

    def step(self, infer_request, response_choice, current_turn):
        infer_request.messages.append(dict(FEEDBACK))
        return {"infer_request": infer_request}


multi_turns["feedback"] = Feedback
orms["spread"] = Spread
callbacks_map["stopwatch"] = Stopwatch
