"""Every process holds the whole step's samples and makes the same decisions. Only the work is shared out.

So no collective can depend on what one process happens to see, and a step is the same on any number of them.
"""

import logging
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from swift.arguments import TrainerConfig
from swift.arguments.parallel_flags import is_launched
from swift.parallel.interrupts import Interrupted, Interrupts, is_main_thread, watch_launcher
from swift.parallel.watch import FOR_EVER, Watch
from swift.rl_core.packing import in_order, share_out
from swift.utils.errors import UserError
from swift.utils.logger import get_logger, print_traceback

T = TypeVar("T")
SECONDS_TO_AGREE = 15  # that a failed process waits for the others, so that they can save a checkpoint together


class _Failure(NamedTuple):
    cause: str
    signal_number: int | None

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "_Failure":
        told = str(error) if isinstance(error, UserError) else "".join(traceback.format_exception_only(error)).strip()
        return cls(f"Process {rank} failed: {told}", error.number if isinstance(error, Interrupted) else None)


def _first_error(values: list[Any]) -> BaseException | None:
    """A fault comes before a signal, which may only be the alert that it raised."""
    failures = sorted((one for one in values if isinstance(one, _Failure)), key=lambda one: bool(one.signal_number))
    return next((Interrupted(number) if number else UserError(cause) for cause, number in failures), None)


class World:
    """With no `timeout`, this process alone."""

    def __init__(self, timeout: timedelta | None = None) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if timeout else (0, 1)
        self.is_first = self.rank == 0
        self.interrupts, self._may_stop = Interrupts(), False
        self._watch: Watch | None = None
        self._agreed: BaseException | None = None
        if self.size > 1:
            # Under --async_generate the update has a thread of its own, and so needs its own order of collectives.
            self._groups = {is_main: dist.new_group(backend="gloo", timeout=timeout) for is_main in (True, False)}
            self._ring = dist.new_group(backend="gloo", timeout=FOR_EVER)

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank. This is also where each learns that another has failed."""
        if self.size == 1:
            return [value]
        if self._may_stop and is_main_thread():
            self.interrupts.raise_pending()
        values = self._exchange(value)
        if error := _first_error(values):
            self._agreed = error
            raise error
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Gathers the result of work that has no collectives, and that a signal may therefore cut short."""
        with self.interrupts.allowed() if self._may_stop and is_main_thread() else nullcontext():
            result = work()
        return self.gather(result)

    def on_first(self, work: Callable[[], T]) -> T:
        results: list[Any] = self.each(work if self.is_first else lambda: None)
        return results[0]

    def shared_out(
        self, items: Sequence[Any], groups: list[list[int]], work: Callable[[list[Any]], Sequence[T]], team: int = 1
    ) -> list[T]:
        """What `work` gives for each item. Each `team` of neighbouring processes works on a share together."""
        shares = share_out(groups, len, self.size // team)

        def answer() -> Sequence[T]:
            return work([items[index] for index in own]) if (own := shares[self.rank // team]) else []

        return in_order(shares, self.each(answer) if team == 1 else self.gather(answer())[::team])

    def stoppable(self) -> AbstractContextManager[None]:
        """Within this a signal stops training: at once in a lone process, and otherwise where all can stop."""
        return self.interrupts.allowed() if self.size == 1 else self._stoppable_together()

    @contextmanager
    def watched(self) -> Iterator["World"]:
        """Within this, one process's failure or death ends them all, with its cause. It may be nested."""
        if self.size == 1 or self._watch:
            yield self
            return
        self._watch = Watch(self._ring)
        try:
            yield self
        except BaseException as error:
            raise self.agree_on(error) from error.__cause__
        finally:
            self._watch.stop()
            self._watch = None

    def agree_on(self, error: BaseException) -> BaseException:
        """Returns what to raise, once every process knows. If they cannot be reached, it ends them, and this one."""
        if not self._watch or error is self._agreed:
            return error
        deadline = threading.Timer(SECONDS_TO_AGREE, self.give_up, [error])
        if not isinstance(error, Interrupted):  # which is raised only where the others are sure to come
            deadline.start()
            self._watch.alert()
        try:
            values = self._exchange(_Failure.of(error, self.rank))
        except RuntimeError:  # one has died, and the watch is about to say which
            threading.Event().wait(SECONDS_TO_AGREE / 2)
            self.give_up(error)
        deadline.cancel()
        self._agreed = (_first_error(values) if isinstance(error, Interrupted) else None) or error
        return self._agreed

    def give_up(self, error: BaseException) -> None:
        """Ends all the processes now, if there are others."""
        if self._watch:
            if not isinstance(error, UserError):
                print_traceback(error)
            self._watch.abandon(_Failure.of(error, self.rank).cause)

    @contextmanager
    def _stoppable_together(self) -> Iterator[None]:
        self._may_stop = True
        try:
            yield
        finally:
            self._may_stop = False

    def _exchange(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self._groups[is_main_thread()])
        return values


def make_current(device: torch.device) -> None:
    """DeepSpeed and FSDP use the current GPU, which each thread has to choose."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def join_world(args: TrainerConfig, device: torch.device) -> World:
    """The processes that torchrun started. DeepSpeed and FSDP need a process group even for one."""
    if args.dry_run:
        return World()
    if args.world_size > 1 and not is_launched():
        raise UserError("NPROC_PER_NODE and NNODES act on the swift command. Start a Python script with torchrun.")
    if dist.is_torchelastic_launched():
        watch_launcher()
    if args.world_size == 1 and not (args.zero_stage or args.shards_weights or args.shards_teacher):
        return World()
    make_current(device)
    if not dist.is_initialized():
        alone: dict[str, Any] = {} if is_launched() else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=args.ddp_timeout), **alone)
    if int(os.environ.get("RANK", "0")):
        get_logger().setLevel(logging.ERROR)  # the first process says all that the others would
    return _joined(args.ddp_timeout)


@cache
def _joined(seconds: float) -> World:
    return World(timedelta(seconds=seconds))
