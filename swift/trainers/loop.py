"""The training loop that every objective shares."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from transformers import DefaultFlowCallback, EarlyStoppingCallback, TrainerControl, TrainerState, set_seed
from transformers.trainer_callback import CallbackHandler, ExportableState

from swift.arguments import TrainerConfig
from swift.arguments.base import log_idle
from swift.arguments.model import ARGS_FILE
from swift.callbacks.base import callbacks_map
from swift.callbacks.progress import ProgressCallback
from swift.callbacks.reporting import ReportCallback, trackers
from swift.model.checkpointing import train_without_dropout
from swift.model.device import configure_device, describe_device, find_device, peak_memory_gib
from swift.model.policy import Policy
from swift.parallel.world import join_world
from swift.template import Template
from swift.trainers import checkpoint
from swift.trainers.backend import Backend
from swift.trainers.experiment import check_experiment
from swift.trainers.metrics import Metrics
from swift.trainers.optimizer import build_scheduler, seek_schedule
from swift.trainers.overrides import check_overrides
from swift.trainers.run_folder import (
    append_jsonl,
    archive_logs,
    check_output_dir,
    check_unlocked,
    checkpoint_to_resume,
    choose_run_folder,
    drop_partial_lines,
    is_same_run,
    lock_run_directory,
)
from swift.utils.errors import UserError, registered
from swift.utils.logger import get_logger

MAX_SKIPPED_STEPS = 10  # in a row; float16 needs a few to find its loss scale
# After these the processes agree on `control`, and learn of a callback that raised in one of them.
_DECIDING_EVENTS = (
    "on_train_begin",
    "on_pre_optimizer_step",
    "on_step_end",
    "on_epoch_end",
    "on_log",
    "on_evaluate",
    "on_save",
)


class Trainer(ABC):
    """Steps, logs, evaluates and saves. An objective supplies the abstract methods.

    Construction has two parts, so that bad input fails before weights load: `__init__`, and then, once the objective
    has set `policy`, `model` and `backend`, `prepare_training`.
    """

    policy: Policy
    model: torch.nn.Module
    backend: Backend

    def __init__(self, args: TrainerConfig, template: Template, callbacks: Sequence[Any], can_evaluate: bool) -> None:
        check_overrides(self)
        self.args = copy(args)
        self.template = template
        self.device = find_device(args.use_cpu)
        self.world = join_world(args, self.device)
        self.resume_from = checkpoint_to_resume(args.resume_from_checkpoint, args)
        self._is_same_run = bool(self.resume_from and is_same_run(args.resume_from_checkpoint, self.resume_from, args))
        if not args.dry_run:
            check_unlocked(args, self.resume_from)
        log_idle(args.idle_flags())
        if not can_evaluate:
            if args.asks_for_evaluation:
                get_logger().warning("--eval_strategy and --eval_steps have no effect: there is no validation data.")
            self.args.eval_strategy = "no"
        if args.load_best_model_at_end:
            self._require_evaluation("--load_best_model_at_end")
        configure_device(self.device)
        self.metrics = Metrics(self.device, self.world)
        self.state, self.control = TrainerState(), TrainerControl()
        self.last_checkpoint: Path | None = None
        self._named_callbacks = [
            registered(name, callbacks_map, "callbacks", "callbacks_map") for name in args.callbacks
        ]
        self._progress, self._report = ProgressCallback(self.args, self), ReportCallback()
        own_trackers = trackers(args.report_to, args.run_name) if self.world.is_first else []
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback(), self._progress, *own_trackers, self._report], None, None, None, None
        )
        for callback in callbacks:
            self.add_callback(callback)
        self.run_files: dict[str, str] = {}  # text by file name, written once the run directory is locked
        self._skipped_steps = 0
        self._is_format1_run = False
        self._kept_as_best: Path | None = None  # a checkpoint that was not otherwise due

    @property
    @abstractmethod
    def epochs_per_step(self) -> Fraction: ...

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Fingerprints of the data and the models, as JSON values. They are read only to save and to resume."""

    @abstractmethod
    def accumulate_gradients(self) -> None:
        """Runs one optimiser step's forward and backward passes."""

    @abstractmethod
    def measure_validation(self, metrics: Metrics) -> None: ...

    @abstractmethod
    def progress(self) -> dict[str, Any]:
        """The objective's own state, as JSON values."""

    @abstractmethod
    def restore_progress(self, progress: dict[str, Any], folder: Path) -> None:
        """Called before the checkpoint's weights are loaded."""

    def save_progress_files(self, folder: Path) -> None:  # noqa: B027
        """Writes whatever of the objective's state is too large for `progress`."""

    def after_update(self) -> None:  # noqa: B027
        """Called when a step's weights are final, before they are logged or saved."""

    @property
    def max_steps(self) -> int:
        args = self.args
        return (
            args.max_steps
            if args.max_steps > 0
            else math.ceil(Fraction(str(args.num_train_epochs)) / self.epochs_per_step)
        )

    def report_idle(self, reason: str, patterns: str) -> None:
        """For flags whose lack of effect does not show in the flags alone."""
        log_idle({name: reason for name in self.args.given(patterns) if name not in self.args.idle_flags()})

    def prepare_training(self) -> None:
        args = self.args
        self.optimizer = self.backend.optimizer
        self.lr_scheduler = build_scheduler(self.optimizer, args, self.max_steps)
        self._output_root = copy(args)
        self.run_folder = choose_run_folder(args, self.resume_from, self.world, has_shards=self.backend.in_lockstep)
        args.output_dir = str(self.run_folder)
        handler = self.callback_handler
        handler.model, handler.processing_class = self.model, self.template.tokenizer
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler
        for cls in self._named_callbacks:
            self.add_callback(cls(args, self))
        self._mark_state()
        self._notify("on_init_end")

    def add_callback(self, callback: Any) -> None:
        if callback is EarlyStoppingCallback or isinstance(callback, EarlyStoppingCallback):
            self._require_evaluation("EarlyStoppingCallback")
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def collect_implicit_flags(self) -> dict[str, Any]:
        """What the flags may only have named, and what a trainer that was built in Python has no flags for."""
        template = self.template
        names = ("enable_thinking", "response_prefix", "agent_template", "use_chat_template")
        return {
            "system_text": template.default_system,
            "max_pixels": template.picture_reader and template.picture_reader.max_pixels,
        } | {name: getattr(template, name) for name in names}

    def check_resumed_flags(self, checkpoint_directory: Path) -> None:
        check_experiment(checkpoint_directory, self.args.to_dict() | self.collect_implicit_flags(), self._is_same_run)

    def train(self, resume_from_checkpoint: str | bool | None = None) -> dict[str, Any]:
        """Trains to the last step, and returns the run's summary."""
        with ExitStack() as lock, self.world.interrupts.held(), self.world.watched():
            if self.world.is_first:
                lock.enter_context(lock_run_directory(self.run_folder))
            self._begin(resume_from_checkpoint)
            try:
                self._notify("on_train_begin")
                while self.state.global_step < self.state.max_steps and not self.control.should_training_stop:
                    self._step()
                    self._log_evaluate_save()
            except BaseException as error:
                agreed = self.world.agree_on(error)
                self._report.on_train_end(self.args, self.state, self.control)
                raise agreed from error.__cause__
            finally:
                self._progress.bar.stop()
            if self.args.load_best_model_at_end:
                self._load_best_weights()
            self._notify("on_train_end")
            summary = self._summary()
            self.append_to("logging.jsonl", [summary])
        return summary

    def evaluate(self) -> dict[str, float]:
        """The metrics on the validation rows. Training goes on afterwards as it would have without."""
        if self.args.dry_run:
            raise UserError("evaluate() needs weights, which dry_run=True does not load.")
        metrics, random_state = Metrics(self.device, self.world), checkpoint.random_state()
        train_without_dropout(self.model)
        with torch.no_grad():
            self.measure_validation(metrics)
        checkpoint.set_random_state(random_state)
        return {f"eval_{name}": value for name, value in metrics.flush().items()}

    def log(self, values: dict[str, Any]) -> None:
        state, elapsed = self.state, time.perf_counter() - self._start_time
        seconds_per_step = elapsed / max(1, state.global_step - self._start_step)
        line = values | {
            "epoch": state.epoch,
            "global_step/max_steps": f"{state.global_step}/{state.max_steps}",
            "elapsed_time": str(timedelta(seconds=round(elapsed))),
            "remaining_time": str(timedelta(seconds=round(seconds_per_step * (state.max_steps - state.global_step)))),
            "memory(GiB)": round(peak_memory_gib(self.device), 2),
            "train_speed(s/it)": seconds_per_step,
        }
        state.log_history.append(line | {"step": state.global_step})
        self.append_to("logging.jsonl", state.log_history[-1:])
        self._notify("on_log", logs=line)

    def append_to(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """A JSONL file of the run's, which the first process writes."""
        if self.world.is_first:
            append_jsonl(self.run_folder / name, records)

    def _require_evaluation(self, feature: str) -> None:
        if self.args.eval_strategy == "no":
            raise UserError(
                f"{feature} needs evaluation. Give validation rows (--val_dataset, --split_dataset_ratio or "
                "eval_dataset), and an --eval_strategy other than no."
            )

    def _mark_state(self) -> None:
        self.state.is_world_process_zero = self.state.is_local_process_zero = self.world.is_first

    def _begin(self, given: str | bool | None) -> None:
        resume_from = checkpoint_to_resume(given, self._output_root) if given else self.resume_from
        if len(set(self.world.gather(resume_from and resume_from.name))) > 1:
            raise UserError("The machines see different checkpoints. Put --output_dir on a file system that all share.")
        self.world.on_first(lambda: check_output_dir(self.args, given or self.args.resume_from_checkpoint))
        set_seed((self.args.seed + self.world.rank) % 2**32)
        has_trained = self.state.global_step > 0  # in an earlier call of train()
        if resume_from:
            self._is_same_run = is_same_run(given or self.args.resume_from_checkpoint, resume_from, self._output_root)
            self._resume(resume_from)
        continues_logs = has_trained or bool(resume_from and resume_from.resolve().parent == self.run_folder)
        self.state.max_steps = self.max_steps
        self.state.num_train_epochs = math.ceil(self.max_steps * self.epochs_per_step)
        self.state.compute_steps(self.args, self.max_steps)
        self.world.on_first(lambda: self._write_run_files(continues_logs))
        self._start_time = time.perf_counter()
        self._start_step = self._logged_step = self.state.global_step
        log = get_logger().info
        log(
            "Training on %s%s in %s. %s",
            describe_device(self.device),
            f", one of {self.world.size} processes," if self.world.size > 1 else "",
            self.policy.dtype,
            self._parameter_info(),
        )
        log("%d steps to go. Writing to %s", max(0, self.max_steps - self._start_step), self.run_folder)

    def _write_run_files(self, continues_logs: bool) -> None:
        if continues_logs:
            drop_partial_lines(self.run_folder)
        else:
            archive_logs(self.run_folder)
        for name, text in self.run_files.items():
            (self.run_folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        self._write_args(self.run_folder)

    def _step(self) -> None:
        state = self.state
        epoch = int(state.global_step * self.epochs_per_step)
        with self._saving_on_failure(rolls_back=True):
            if state.global_step == self._start_step or epoch > int((state.global_step - 1) * self.epochs_per_step):
                self._notify("on_epoch_begin")
            self._notify("on_step_begin")
            train_without_dropout(self.model)
            with self.world.stoppable():
                self.accumulate_gradients()
            if state.global_step == self._start_step and (fast_paths := str(self.policy.traits.fast_paths)):
                get_logger().info("These fast paths agree with their baselines: %s.", fast_paths)
            self._notify("on_pre_optimizer_step")
        with self.metrics.timing("optimizer"):
            self._update_weights()
        if self._skipped_steps == MAX_SKIPPED_STEPS:
            self._log_training(state.global_step + 1)  # so that the report shows the cause
            raise UserError(
                f"The gradient was not finite in {MAX_SKIPPED_STEPS} steps running. "
                "Lower --learning_rate, or use a wider --torch_dtype."
            )
        with self._saving_on_failure():
            try:
                self._notify("on_optimizer_step")
            finally:  # the weights have changed, so the step counts
                state.global_step += 1
                self.after_update()
                state.epoch = float(state.global_step * self.epochs_per_step)
            self._notify("on_step_end")
            if int(state.epoch) > epoch or self.control.should_training_stop:
                self._notify("on_epoch_end")

    @contextmanager
    def _saving_on_failure(self, rolls_back: bool = False) -> Iterator[None]:
        """A failed reward, callback or server, or a signal, must not cost the steps since the last checkpoint.

        With `rolls_back`, the checkpoint has the data position and the random state from before the block.
        """
        before = self._capture_unsaved_state() if rolls_back else None
        try:
            yield
        except BaseException as error:
            agreed = self.world.agree_on(error)
            if unsaved := before or self._capture_unsaved_state():
                self._write_checkpoint(*unsaved)  # with no rotation, because these weights may be what went wrong
            raise agreed from error.__cause__

    def _capture_unsaved_state(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        is_saved = self.state.global_step == self._start_step or self.last_checkpoint == self._checkpoint_folder
        return None if is_saved or self.args.save_strategy == "no" else (self.progress(), checkpoint.random_state())

    def _update_weights(self) -> None:
        self._learning_rate = seek_schedule(self.lr_scheduler, self.state.global_step)
        norm = self.backend.step()
        self.metrics.add("grad_norm", norm)
        self._skipped_steps = 0 if math.isfinite(norm) else self._skipped_steps + 1
        if self._skipped_steps:
            get_logger().warning("Step %d is skipped: its gradient is not finite.", self.state.global_step + 1)

    def _log_training(self, step: int) -> None:
        self.log(self.metrics.flush(step - self._logged_step) | {"learning_rate": self._learning_rate})
        self._logged_step = step

    def _log_evaluate_save(self) -> None:
        args, control = self.args, self.control
        is_last, evaluation = control.should_training_stop, {}
        if control.should_log or is_last:
            with self._saving_on_failure():
                self._log_training(self.state.global_step)
        try:
            if args.eval_strategy != "no" and (control.should_evaluate or is_last):
                with self._saving_on_failure(rolls_back=True):
                    with self.world.stoppable():
                        evaluation = self.evaluate()
                    self.log(evaluation)
                    self._notify("on_evaluate", metrics=evaluation)
        except BaseException as error:
            raise self.world.agree_on(error) from error.__cause__
        finally:  # the score picks the best checkpoint, so it comes first; but its failure must not cost the training
            is_due = control.should_save or (control.should_training_stop and args.save_strategy != "no")
            is_best = self._record_best_score(evaluation) and (is_due or args.save_strategy != "no")
            if is_due or is_best:
                self._write_and_rotate(is_best, is_due)
                self._notify("on_save")

    def _record_best_score(self, evaluation: dict[str, float]) -> bool:
        """Returns whether this evaluation is the best so far."""
        state, name = self.state, self.args.metric_for_best_model.removeprefix("eval_")
        score, sign = evaluation.get(f"eval_{name}", math.nan), 1 if self.args.greater_is_better else -1
        if math.isnan(score) or (state.best_metric is not None and sign * score <= sign * state.best_metric):
            return False
        state.best_metric, state.best_global_step = score, state.global_step
        return True

    def _load_best_weights(self) -> None:
        best = self.state.best_model_checkpoint
        if not (best and all(self.world.gather(Path(best).is_dir()))):
            raise UserError(
                f"--load_best_model_at_end cannot find the best checkpoint ({best or 'no evaluation gave a score'}). "
                f"The last checkpoint is {self.last_checkpoint}."
            )
        get_logger().info("Loading the best weights from %s", best)
        self.backend.load_weights(Path(best))

    def _write_and_rotate(self, is_best: bool, is_due: bool) -> None:
        args, state, folder = self.args, self.state, self._checkpoint_folder
        if is_best:
            state.best_model_checkpoint = str(folder)
        self._write_checkpoint(self.progress(), checkpoint.random_state())
        if is_best:
            if self._kept_as_best and self._kept_as_best.exists() and self.world.is_first:
                checkpoint.delete_checkpoint(self._kept_as_best)
            self._kept_as_best = None if is_due else folder
        if args.save_total_limit and self.world.is_first:
            keep = {folder, Path(state.best_model_checkpoint or folder)}
            checkpoint.rotate_checkpoints(self.run_folder, args.save_total_limit, keep)

    @property
    def _checkpoint_folder(self) -> Path:
        return self.run_folder / f"checkpoint-{self.state.global_step}"

    def _write_checkpoint(self, progress: dict[str, Any], random_state: dict[str, Any]) -> None:
        args, state, folder = self.args, self.state, self._checkpoint_folder
        random_states = self.world.gather(random_state)
        progress = progress | {"identity": self.identity, "is_format1_run": self._is_format1_run}

        def write_small_files() -> None:
            self.template.save(draft)
            state.stateful_callbacks = {name: one.state() for name, one in self._list_stateful_callbacks().items()}
            state.save_to_json(str(draft / checkpoint.STATE_FILE))
            self._write_args(draft, **self._needed_for_inference())
            for rank, own in enumerate([] if args.save_only_model else random_states):
                torch.save(own, draft / _random_state_file(rank))

        with checkpoint.writing_checkpoint(folder, None if args.save_only_model else progress, self.world) as draft:
            self.backend.save_model(draft)
            if not args.save_only_model:
                self.backend.save_optimizer(draft)
                self.save_progress_files(draft)
            self.world.on_first(write_small_files)
        self.last_checkpoint = folder
        get_logger().info("Saved %s", folder)

    def _write_args(self, folder: Path, **more: Any) -> None:
        (folder / ARGS_FILE).write_text(self.args.to_json_string(**more), encoding="utf-8")

    def _needed_for_inference(self) -> dict[str, Any]:
        name = str(self.model.name_or_path)
        model_path = str(Path(name).resolve()) if name and Path(name).is_dir() else None
        return self.collect_implicit_flags() | {"model_path": model_path}

    def _list_stateful_callbacks(self) -> dict[str, ExportableState]:
        return {type(one).__name__: one for one in self.callback_handler.callbacks if isinstance(one, ExportableState)}

    def _resume(self, folder: Path) -> None:
        get_logger().info("Resuming from %s", folder)
        progress = checkpoint.read_progress(folder)
        self.check_resumed_flags(folder)
        self.restore_progress(progress, folder)
        self._is_format1_run = checkpoint.is_format1_run(folder)
        self.backend.load(folder)
        if (file := folder / _random_state_file(self.world.rank)).exists():  # there may have been fewer processes
            checkpoint.set_random_state(torch.load(file, weights_only=True))
        self.state = TrainerState.load_from_json(str(folder / checkpoint.STATE_FILE))
        for name, callback in self._list_stateful_callbacks().items():  # such as EarlyStoppingCallback's counter
            vars(callback).update(self.state.stateful_callbacks.get(name, {}).get("attributes", {}))
        self._mark_state()
        self.last_checkpoint = folder

    def _notify(self, event: str, **details: Any) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, **details)
        if event in _DECIDING_EVENTS:  # a callback may have asked in one process alone
            wishes = self.world.gather(vars(self.control))
            vars(self.control).update({name: any(own[name] for own in wishes) for name in wishes[0]})

    def _parameter_info(self) -> str:
        weights = list(self.policy.weights.outline.parameters())
        total, trained = (
            sum(weight.numel() for weight in weights),
            sum(weight.numel() for weight in weights if weight.requires_grad),
        )
        return f"{type(self.model).__name__}: {total / 1e6:.2f}M parameters, {trained / 1e6:.2f}M trainable."

    def _summary(self) -> dict[str, Any]:
        return {
            "last_model_checkpoint": self.last_checkpoint and str(self.last_checkpoint),
            "best_model_checkpoint": self.state.best_model_checkpoint,
            "best_metric": self.state.best_metric,
            "global_step": self.state.global_step,
            "log_history": self.state.log_history,
            "memory": peak_memory_gib(self.device),
            "model_parameter_info": self._parameter_info(),
        }


def _random_state_file(rank: int) -> str:
    return f"rng_state_{rank}.pt" if rank else "rng_state.pt"
