"""Each command as a function, which takes its arguments' class, command-line words, or None for sys.argv.

torch takes seconds to import, so the flags are read first.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from swift.arguments import (
    ExportArguments,
    InferArguments,
    ReportArguments,
    RLHFArguments,
    RolloutArguments,
    SftArguments,
)
from swift.arguments.base import CheckedFlags, log_idle
from swift.pipelines.plugins import import_plugin
from swift.report import find_run, write_report
from swift.utils.config_file import config_path, redact_config
from swift.utils.logger import get_logger

if TYPE_CHECKING:
    from swift.pipelines.infer import Results

Flags = TypeVar("Flags", bound=CheckedFlags)
Words = Sequence[str] | None


def sft_main(args: SftArguments | Words = None) -> dict[str, Any]:
    """Returns the run's summary."""
    return _train(*_read(SftArguments, args))


def rlhf_main(args: RLHFArguments | Words = None) -> dict[str, Any]:
    """Returns the run's summary."""
    return _train(*_read(RLHFArguments, args))


def infer_main(args: InferArguments | Words = None) -> "Results":
    """Returns a record for each completion, in a list that also has `metrics`."""
    flags = _ready(InferArguments, args)
    from swift.pipelines.infer import infer

    return infer(flags)


def export_main(args: ExportArguments | Words = None) -> str:
    """Returns the folder."""
    flags = _ready(ExportArguments, args)
    from swift.pipelines.merge import export

    return export(flags)


def report_main(args: ReportArguments | Words = None) -> str:
    """Returns the page's path."""
    flags = _ready(ReportArguments, args)
    runs = [find_run(Path(run).expanduser()) for run in flags.runs]
    target = Path(flags.output).expanduser() if flags.output else (Path() if runs[1:] else runs[0]) / "report.html"
    write_report(runs, target)
    get_logger().info("Wrote %s", target)
    return str(target)


def rollout_main(args: RolloutArguments | Words = None) -> None:
    """Samples for a trainer, which sends it weights, until it is stopped."""
    _serve(_ready(RolloutArguments, args), takes_weights=True)


def deploy_main(args: RolloutArguments | Words = None) -> None:
    """Scores tokens as a teacher, with weights that stay as they are, until it is stopped."""
    _serve(_ready(RolloutArguments, args), takes_weights=False)


def _read(cls: type[Flags], args: Flags | Words) -> tuple[Flags, Path | None]:
    """The flags, with their plugins imported, and the config file if they came from one."""
    config = None
    if not isinstance(args, CheckedFlags):
        words = [str(word) for word in (sys.argv[1:] if args is None else args)]
        args, config = cls.from_command_line(words), config_path(words)
    for path in getattr(args, "external_plugins", ()):
        import_plugin(path)
    return args, config


def _ready(cls: type[Flags], args: Flags | Words) -> Flags:
    flags, _ = _read(cls, args)
    log_idle(flags.idle_flags())
    return flags


def _train(args: SftArguments | RLHFArguments, config: Path | None) -> dict[str, Any]:
    from swift.model.device import find_device
    from swift.parallel.world import join_world
    from swift.pipelines.assembly import build_trainer

    with join_world(args, find_device(args.use_cpu)).watched():
        trainer = build_trainer(args)
        if config and not args.dry_run and config.resolve().parent != trainer.run_folder:
            trainer.run_files[config.name] = redact_config(config)
        return trainer.train()


def _serve(args: RolloutArguments, takes_weights: bool) -> None:
    from swift.server.serve import serve

    serve(args, takes_weights)
