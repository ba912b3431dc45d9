"""The entry point: picks the subcommand, and shows a user's error as one message."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Sequence
from functools import cache
from importlib import import_module

from swift import pipelines
from swift.arguments.parallel_flags import is_launched
from swift.arguments.training import TrainingArguments
from swift.cli.help import COMMANDS, terminal_help
from swift.cli.launch import launch
from swift.utils.errors import UserError, did_you_mean
from swift.utils.logger import get_logger, print_traceback, quiet
from swift.version import __version__

USAGE = """\
usage: swift COMMAND [config.yaml] [--flag value ...]
       swift --version

  sft      Trains a language model on a dataset's replies.
  rlhf     Post-trains it: GRPO learns from rewards, GKD from a teacher, DPO from preferences.
  infer    Chats with a model, or has it answer a dataset and scores the answers.
  export   Merges a LoRA checkpoint into its model.
  report   Writes a page about one run or several: swift report RUN [RUN ...]
  rollout  Serves a model that samples for a trainer in another process.
  deploy   Serves a model as a teacher.

`swift COMMAND --help` explains every flag."""
HELP_FLAGS = {"-h", "--help"}


def main(argv: Sequence[str] | None = None) -> int:
    command, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in HELP_FLAGS:
            print(USAGE)
        elif command == "--version":
            print(__version__)
        elif command not in COMMANDS:
            raise UserError(f"Unknown command {command!r}.{did_you_mean(command, COMMANDS)}\n{USAGE}")
        elif HELP_FLAGS.intersection(words):
            print(f"{USAGE.splitlines()[0].replace('COMMAND', command)}\n{terminal_help(COMMANDS[command])}")
        else:
            if issubclass(kind := COMMANDS[command], TrainingArguments) and not is_launched():
                # The flags are read first: a config file may set variables, and a bad flag should be reported once.
                with quiet():
                    args = kind.from_command_line(words)
                if args.world_size > 1 and not args.dry_run:
                    return launch([command, *words])
                _import_training()
            getattr(pipelines, f"{command}_main")(words)
    except UserError as error:
        get_logger().error("%s", error)
        return 2
    except KeyboardInterrupt as stop:
        get_logger().warning("%s", str(stop) or "Stopped.")
        return 128 + getattr(stop, "number", signal.SIGINT)
    return 0


@cache
def _import_training() -> None:
    """The libraries' objects live for ever, so the collector need not go through them, now or during a step."""
    gc.disable()
    try:
        import_module("swift.pipelines.assembly")
        gc.freeze()
    finally:
        gc.enable()


def run(argv: Sequence[str] | None = None) -> None:
    """`main` as a process. Python would wait for a hung reward's threads, and so hold the GPU for ever."""
    sys.excepthook = lambda _, error, __: print_traceback(error)
    status = main(argv)
    if status and any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread()):
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
