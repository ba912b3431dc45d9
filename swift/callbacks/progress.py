"""What the terminal shows during a run."""

from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from swift.callbacks.base import TrainerCallback
from swift.utils.logger import get_logger

_SHOWN = (
    "reward",
    "pass@1",
    "loss",
    "token_acc",
    "rewards/accuracies",
    "kl",
    "grad_norm",
    "completions/mean_length",
    "train_speed(s/it)",
    "remaining_time",
)


def _summary(values: dict[str, Any]) -> str:
    shown = {name: value for name, value in values.items() if name.removeprefix("eval_") in _SHOWN}
    return "  ".join(f"{name} {value if isinstance(value, str) else f'{value:.4g}'}" for name, value in shown.items())


class ProgressCallback(TrainerCallback):
    """A short line for each log event and, on a terminal, a bar with the recent reward and the time left."""

    def __init__(self, args: Any, trainer: Any) -> None:
        super().__init__(args, trainer)
        console = Console(stderr=True)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "<", TimeRemainingColumn())
        self.bar = Progress(
            *columns,
            TextColumn("{task.description}", markup=False),
            console=console,
            disable=not (console.is_terminal and trainer.world.is_first),
            refresh_per_second=1,
            redirect_stdout=False,
            speed_estimate_period=float("inf"),  # a step can outlast any fixed period
        )

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._task = self.bar.add_task("", total=state.max_steps, completed=state.global_step)
        self.bar.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update(self._task, advance=1, description=_summary(self.trainer.metrics.means("reward", "loss")))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        ordered = dict(sorted(logs.items(), key=lambda item: not item[0].endswith("reward")))
        get_logger().info("step %d/%d  %s", state.global_step, state.max_steps, _summary(ordered))
