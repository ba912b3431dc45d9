"""Where a run's metrics go beside its own log: its report, and transformers' trackers."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from transformers.integrations import get_reporting_integration_callbacks

from swift.callbacks.base import TrainerCallback
from swift.report import write_report
from swift.utils.errors import UserError
from swift.utils.logger import get_logger


def trackers(names: Sequence[str], run_name: str | None) -> list[Any]:
    try:
        found = [kind() for kind in get_reporting_integration_callbacks(sorted(set(names) - {"none", "swanlab"}))]
        if "swanlab" in names:
            found.append(_build_swanlab_callback(run_name))
    except (RuntimeError, ImportError) as error:
        raise UserError(f"--report_to names a tracker that is not installed. {error}") from error
    if any(getattr(getattr(tracker, "_log_model", None), "is_enabled", False) for tracker in found):
        raise UserError("WANDB_LOG_MODEL works only with transformers' own Trainer. Unset it.")
    return found


def _build_swanlab_callback(run_name: str | None) -> Any:
    """SwanLab's own. transformers' expects swanlab.get_run() to return None, where it raises."""
    base: Any = import_module("swanlab.integration.transformers").SwanLabCallback

    class SwanLabCallback(base):
        def on_log(self, *args: Any, logs: dict[str, Any], **kwargs: Any) -> None:
            numbers = {name: value for name, value in logs.items() if not isinstance(value, str)}
            super().on_log(*args, logs=numbers, **kwargs)  # it reports an error for each string

    return SwanLabCallback(project=os.environ.get("SWANLAB_PROJECT"), experiment_name=run_name)


class ReportCallback(TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not control.should_training_stop:
            self.on_train_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            try:
                write_report([Path(args.output_dir)], Path(args.output_dir, "report.html"))
            except Exception as error:  # no page is worth the run
                get_logger().warning("The report was not written: %r", error)
