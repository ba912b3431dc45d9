"""Checkpoint folders: whole or absent, versioned, and rotated."""

import json
import os
import random
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from swift.model.device import naming_memory_errors
from swift.parallel.world import World
from swift.utils.errors import UserError
from swift.utils.logger import get_logger
from swift.utils.run_versions import run_versions

FORMAT_VERSION = 2
MANIFEST_FILE = "swift_checkpoint.json"
STATE_FILE = "trainer_state.json"
# Resuming reads these. They are parsed rather than measured, because a user may edit the paths in them.
_JSON_FILES = (STATE_FILE, "args.json", "config.json", "adapter_config.json", "model.safetensors.index.json")


@contextmanager
def writing_checkpoint(folder: Path, progress: dict[str, Any] | None, world: World) -> Iterator[Path]:
    """Yields a hidden folder for all processes to fill, which gets its real name once it is all on disk.

    `progress` is what resuming needs beyond the files; None marks a checkpoint that cannot be resumed.
    """
    draft = _hidden(folder, "draft")
    try:
        world.on_first(lambda: _start(draft))
        with naming_memory_errors("saving"):
            yield draft
        world.gather(None)
        world.on_first(lambda: _finish(draft, folder, progress))
    except (OSError, RuntimeError, SafetensorError) as error:  # each writer has its own way to report a full disk
        raise UserError(f"Cannot write {folder}. Is the disk full? Earlier checkpoints are whole. {error}") from error
    finally:
        if world.is_first:
            shutil.rmtree(draft, ignore_errors=True)


def _hidden(folder: Path, state: str) -> Path:
    return folder.with_name(f".{folder.name}.{state}")


def _start(draft: Path) -> None:
    for leftover in draft.parent.glob(".checkpoint-*.*"):  # of a run that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)


def _finish(draft: Path, folder: Path, progress: dict[str, Any] | None) -> None:
    sizes = {file.relative_to(draft).as_posix(): file.stat().st_size for file in draft.rglob("*") if file.is_file()}
    manifest = {"format_version": FORMAT_VERSION, "files": sizes, "progress": progress}
    (draft / MANIFEST_FILE).write_text(json.dumps(manifest))
    for path in [*draft.rglob("*"), draft]:
        _flush(path)
    if folder.exists():
        folder.rename(_hidden(folder, "replaced"))
    draft.rename(folder)
    _flush(folder.parent)
    shutil.rmtree(_hidden(folder, "replaced"), ignore_errors=True)


def read_progress(folder: Path) -> dict[str, Any]:
    """The `progress` of a checkpoint, having checked that it is whole and can be resumed."""
    if not (folder / MANIFEST_FILE).is_file():
        inside = list_checkpoints(folder)
        hint = f"Did you mean {inside[-1]}?" if inside else "Give a checkpoint-N folder of a swift-rlhf run."
        raise UserError(f"--resume_from_checkpoint {folder} has no {MANIFEST_FILE}. {hint}")
    manifest = _read_json(folder / MANIFEST_FILE)
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format {manifest['format_version']}, from a newer swift-rlhf. Upgrade to open it."
        )
    if manifest["progress"] is None:
        raise UserError(f"{folder} was saved with --save_only_model. Start from it with --adapters or --model.")
    for name, size in manifest["files"].items():
        if name in _JSON_FILES:
            _read_json(folder / name)
        if name.endswith((".pt", ".safetensors", ".distcp", ".metadata")) and not (
            (folder / name).is_file() and (folder / name).stat().st_size == size
        ):
            raise UserError(
                f"{folder / name} is missing or cut short. Copy it again, or resume from another checkpoint."
            )
    return manifest["progress"]


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again, or resume from another checkpoint.") from error


def is_format1_run(checkpoint_directory: Path) -> bool:
    """Whether the run began under format 1. It then keeps that format's reference model and validation split."""
    return read_progress(checkpoint_directory).get("is_format1_run", True)  # format 1 has no such key


def list_checkpoints(run_folder: Path) -> list[Path]:
    """From the earliest step to the latest."""
    found = [path for path in run_folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def newest_whole_checkpoint(root: Path) -> Path | None:
    """Of the latest run under `root` that has any checkpoints. If none of those can be resumed, that is an error."""
    runs = [run for _, run in run_versions(root)]
    problems = []
    for folder in next(filter(None, (list_checkpoints(run) for run in [*runs, root])), [])[::-1]:
        try:
            read_progress(folder)
            return folder
        except UserError as error:
            get_logger().warning("Passed over: %s", error)
            problems.append(error)
    if problems:
        raise problems[0]
    return None


def rotate_checkpoints(run_folder: Path, limit: int, keep: set[Path]) -> None:
    existing = list_checkpoints(run_folder)
    for folder in [folder for folder in existing if folder not in keep][: max(0, len(existing) - limit)]:
        delete_checkpoint(folder)


def delete_checkpoint(folder: Path) -> None:
    """It is renamed first, so that a half-deleted folder is never taken for a checkpoint."""
    shutil.rmtree(folder.rename(_hidden(folder, "deleted")))


def random_state() -> dict[str, Any]:
    """Of the global generators, which rewards, callbacks and SFT's dropout draw from. Sampling does not."""
    numpy_state: Any = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
