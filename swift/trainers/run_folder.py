"""The folder that a run writes to."""

import base64
import fcntl
import json
import math
import mmap
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

from swift.arguments import TrainerConfig
from swift.arguments.model import ARGS_FILE
from swift.parallel.world import World
from swift.trainers.checkpoint import list_checkpoints, newest_whole_checkpoint
from swift.utils.errors import UserError
from swift.utils.logger import get_logger
from swift.utils.run_versions import run_versions

SECONDS_TO_APPEAR = 90
LOCK_FILE = ".lock"
LOG_FILES = ("logging.jsonl", "completions.jsonl")


def wants_newest(resume_from: object) -> bool:
    return str(resume_from).lower() == "true"


def checkpoint_to_resume(resume_from: object, args: TrainerConfig) -> Path | None:
    if not wants_newest(resume_from):
        return Path(str(resume_from)) if resume_from and str(resume_from).lower() != "false" else None
    if not (newest := newest_whole_checkpoint(Path(args.output_dir).resolve())):
        get_logger().info("There is no checkpoint under %s, so training starts afresh.", args.output_dir)
    return newest


def check_output_dir(args: TrainerConfig, resume_from: object) -> None:
    """Refuses a folder that cannot be written, or not without harm to checkpoints that are there."""
    root = Path(args.output_dir).resolve()
    nearest = next(path for path in (root, *root.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"--output_dir {root} cannot be written, because {nearest} is not a writable folder.")
    existing = [] if args.add_version else list_checkpoints(root)
    if existing and not wants_newest(resume_from) and existing[-1] != Path(str(resume_from)).resolve():
        raise UserError(
            f"--output_dir {root} holds checkpoints that this run would replace. Choose another folder, give "
            f"--add_version true, or continue with --resume_from_checkpoint {existing[-1]}."
        )


def is_same_run(resume_from: object, checkpoint_directory: Path, args: TrainerConfig) -> bool:
    """Whether resuming continues the checkpoint's own run, rather than starting a new run from it."""
    is_inside = checkpoint_directory.resolve().parent == Path(args.output_dir).resolve()
    return wants_newest(resume_from) or (is_inside and not args.add_version)


def check_unlocked(args: TrainerConfig, resume_from: Path | None) -> None:
    """Fails before weights load where `lock_run_directory` would fail after."""
    directory = _find_continued_run(args, resume_from) or (None if args.add_version else Path(args.output_dir))
    if directory and (directory / LOCK_FILE).is_file():
        with (directory / LOCK_FILE).open() as file:
            _acquire_lock(file, fcntl.LOCK_SH)


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """The kernel releases the lock when the process dies, so it is never stale."""
    with (directory / LOCK_FILE).open("a") as file:
        _acquire_lock(file, fcntl.LOCK_EX)
        os.register_at_fork(after_in_child=file.close)  # a reward's subprocess may outlive the run
        yield


def _acquire_lock(file: IO[str], mode: int) -> None:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(
            f"{Path(file.name).parent} is locked: another run is writing to it. Stop that run, or give another "
            "--output_dir."
        ) from None
    except OSError as error:  # Lustre and NFS can be mounted without locks
        get_logger().warning("Cannot lock %s: %s. Start only one run in that directory.", file.name, error.strerror)


def archive_logs(directory: Path) -> None:
    """Moves an earlier run's logs to previous-N, so that a new run in `directory` neither shows nor loses them."""
    if any((directory / name).exists() for name in LOG_FILES):
        archive = next(path for index in count(1) if not (path := directory / f"previous-{index}").exists())
        archive.mkdir()
        for name in (*LOG_FILES, ARGS_FILE, "report.html"):
            with suppress(FileNotFoundError):
                (directory / name).rename(archive / name)
        get_logger().info("Moved the previous run's logs to %s", archive)


def drop_partial_lines(directory: Path) -> None:
    """A killed run may leave half a log line, which would corrupt the next line appended."""
    for path in (directory / name for name in LOG_FILES):
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                size = content.rfind(b"\n") + 1
            os.truncate(path, size)


def _find_continued_run(args: TrainerConfig, resume_from: Path | None) -> Path | None:
    return resume_from.parent if resume_from and wants_newest(args.resume_from_checkpoint) else None


def choose_run_folder(args: TrainerConfig, resume_from: Path | None, world: World, has_shards: bool) -> Path:
    folder = world.on_first(lambda: _find_continued_run(args, resume_from) or _create(args))
    if has_shards and args.save_strategy != "no" and not args.save_only_model and not _is_shared(folder, world):
        raise UserError("Each process saves its own shard. Put --output_dir on a file system that all share.")
    return folder


def _create(args: TrainerConfig) -> Path:
    root = Path(args.output_dir).resolve()
    root.mkdir(parents=True, exist_ok=True)
    while args.add_version:
        folder = root / f"v{max(dict(run_versions(root)), default=-1) + 1}-{time.strftime('%Y%m%d-%H%M%S')}"
        with suppress(FileExistsError):  # another job of a sweep took this name first
            folder.mkdir()
            return folder
    return root


def _is_shared(folder: Path, world: World) -> bool:
    """Whether all processes see what the first writes there. A network file system may take a while."""
    marker = world.on_first(lambda: Path(tempfile.mkdtemp(prefix=".shared-", dir=folder)))
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(1)
    is_seen = all(world.gather(marker.exists()))
    world.on_first(marker.rmdir)
    return is_seen


def append_jsonl(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(map(_format_line, records))


def format_jsonl(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(map(_format_line, records))


def _format_line(record: Mapping[str, Any]) -> str:
    return json.dumps(_as_json(record), ensure_ascii=False, default=str) + "\n"


def _as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, for which strict readers need null, and no bytes."""
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value
