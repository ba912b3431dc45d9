"""Rollouts of several turns. Each trajectory is a coroutine, which advances whenever its own tools let it."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from swift.infer_engine.chat_engine import request_seeds
from swift.infer_engine.pump import Advance, Pump
from swift.parallel.world import World
from swift.rewards.deadlines import CLEAN_UP_SECONDS, run_async
from swift.rl_core.data import OnPolicySample, by_group
from swift.rl_core.interaction import MultiTurnScheduler, add_reply, awaited, through_last_reply
from swift.rl_core.requests import RequestConfig, RolloutOutput
from swift.rl_core.turns import adopt_turns, reported_turns
from swift.rollout.trajectory import CURRENT, NoFurtherTurnError, Trajectory, TurnRules
from swift.utils.errors import UserError


@dataclass
class MultiTurnRollout:
    scheduler: MultiTurnScheduler
    advance: Advance
    rules: TurnRules
    world: World
    trains_all_turns: bool
    # OpenMP makes every product wait longer once a second thread uses it, so an engine on this CPU stays in this one.
    is_engine_inline: bool

    @property
    def _config(self) -> RequestConfig:
        params, length = self.rules.params, self.rules.max_completion_length
        stop = list(params.stop_words.words) if params.stop_words else []
        return RequestConfig(length, params.temperature, params.top_k, params.top_p, params.repetition_penalty, stop)

    def complete(self, samples: Sequence[OnPolicySample], seed: Sequence[int]) -> None:
        seeded = list(zip(samples, request_seeds(seed, len(samples)), strict=True))
        done = self.world.shared_out(seeded, by_group(samples), lambda own: run_async(self._run_all(own)))
        reader = self.rules.template.picture_reader
        for sample, finished in zip(samples, done, strict=True):
            vars(sample).update(vars(finished))  # which another process may have made
            for one in sample.sequences:
                one.pictures = reader.adopt(one.pictures) if reader and one.pictures else None

    async def _run_all(self, seeded: list[tuple[OnPolicySample, int]]) -> list[OnPolicySample]:
        pump = Pump(self.advance)
        trajectories = [Trajectory(sample, np.random.default_rng(seed), self.rules, pump) for sample, seed in seeded]
        tasks = [asyncio.ensure_future(self._run(one)) for one in trajectories]
        thread = None if self.is_engine_inline else ThreadPoolExecutor(1)
        pumping = asyncio.ensure_future(pump.run(thread))  # its errors come here, where no plugin can swallow them
        everything: Any = asyncio.gather(*tasks)
        try:
            await asyncio.wait([everything, pumping], return_when=asyncio.FIRST_COMPLETED)
            if pumping.done():
                pumping.result()
            return everything.result()
        finally:
            for task in (*tasks, pumping):
                task.cancel()
            await asyncio.wait([*tasks, pumping, everything], timeout=CLEAN_UP_SECONDS)
            for ended in (one for one in (pumping, everything) if one.done() and not one.cancelled()):
                ended.exception()  # or asyncio reports it as unread
            if thread:
                thread.shutdown()

    async def _run(self, trajectory: Trajectory) -> OnPolicySample:
        CURRENT.set(trajectory)
        sample, scheduler = trajectory.sample, self.scheduler
        request = sample.to_infer_request(include_extra=True)
        try:
            result = await scheduler.run(request, self._config)
        except NoFurtherTurnError:  # the plugin's `run` would not stop, and so reports nothing
            add_reply(trajectory.last_messages, trajectory.turns[-1].text)
            result = RolloutOutput(
                trajectory.last_response, trajectory.last_messages, [t.token_ids for t in trajectory.turns]
            )
        except Exception as error:
            error.add_note(f"Raised in {type(scheduler).__name__}, on {sample.row_origin}.")
            raise
        finally:
            await asyncio.shield(awaited(scheduler.on_trajectory_end(request)))
        self._adopt(trajectory, result if isinstance(result, list) else [result])
        return sample

    def _adopt(self, trajectory: Trajectory, outputs: list[RolloutOutput]) -> None:
        sample = trajectory.sample
        if not all(isinstance(one, RolloutOutput) for one in outputs) or not (
            turns := reported_turns(trajectory.turns, outputs)
        ):
            raise UserError(
                f"{type(self.scheduler).__name__}.run must return a RolloutOutput with replies that it sampled."
            )
        if not self.trains_all_turns:  # each output has a last round
            lasts = [output.response.choices[0].token_ids for output in outputs]
            is_kept = [turn.has_own_mask or turn.token_ids in lasts or turn is turns[-1] for turn in turns]
            turns = [
                turn if kept else turn._replace(mask=[0] * len(turn.mask))
                for turn, kept in zip(turns, is_kept, strict=True)
            ]
        sample.apply_rollout_output(rollout_output=outputs[-1])
        sample.response_token_ids = [turn.token_ids for turn in turns]
        sample.response_loss_mask = [turn.mask for turn in turns]
        has_logprobs = all(turn.logprobs for turn in turns)
        sample.rollout_logprobs = [list(compress(turn.logprobs, turn.mask)) for turn in turns if has_logprobs]
        sample.rollout_infos = {"num_turns": len(turns)} | sample.rollout_infos
        if trajectory.ended_by:
            sample.messages = through_last_reply(sample.messages)
            sample.finish_reason, sample.rollout_infos["ended_by"] = "length", trajectory.ended_by
        sample.first_reply = trajectory.first_reply
        sample.earlier_dialogues = [output.messages or [] for output in outputs[:-1]]
        adopt_turns(sample, turns)
