"""The files of a local dataset directory that belong to one split."""

import glob
import re
from pathlib import Path

from swift.dataset.format1 import FORMAT1_SUFFIXES, add_format1_note
from swift.dataset.readers import FILE_SUFFIXES, get_format_suffix
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

# The keywords and separators by which the datasets library recognises splits.
_SPLIT_KEYWORD = re.compile(
    r"(?:^|[-._ 0-9/])(train(?:ing)?|val(?:id|idation)?|dev|test(?:ing)?|eval(?:uation)?)(?![^-._ 0-9/])"
)
_METADATA_FILE = re.compile(r"(readme|licen[cs]e|notice|requirements)\.txt|(config|dataset_infos?)\.json|~\$.*", re.I)
_DATA_FILES_CARD = re.compile(rb"\s*---\s(?:(?!\n---).)*\b(data_files|data_dir):", re.DOTALL)
_DATA_SUFFIXES = (*FILE_SUFFIXES, ".xlsx", ".xls", ".ods", ".arrow", ".feather", ".zst", ".lz4")


def list_saved_splits(directory: Path, split: str, is_only_split: bool) -> list[Path]:
    """The subdirectories to read if `DatasetDict.save_to_disk` wrote `directory`, and otherwise none."""
    if not (directory / "dataset_dict.json").is_file():
        return []
    names = sorted(path.parent.name for path in directory.glob("*/state.json"))
    takes_all = split == "train" and is_only_split
    selected = [name for name in names if name == split or (takes_all and not _is_evaluation_split(name))]
    if not selected:
        raise UserError(f"{directory} has no {split} split. Name one of its subdirectories: {', '.join(names)}.")
    return [directory / name for name in selected]


def list_data_files(
    directory: Path, subset: str | None, split: str, is_only_split: bool, as_format1: bool
) -> list[Path]:
    """Empty if the datasets library can read the split itself, without omitting a file or retyping a CSV's 007."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(str(directory), subset)
        known = [Path(file) for file in builder.config.data_files[split]]
        is_text = builder.name in ("csv", "json", "text") and not getattr(builder.config, "field", None)
        if builder.name.endswith("folder") and not any(path.stem == "metadata" for path in known):
            known = []  # it chose the images, which outnumber the files that refer to them
    except Exception:  # it fails on mixed formats; if no file is found below either, read_hub reports the error
        known, is_text = [], False
    if as_format1:
        return known if is_text and all(path.suffix.lower() in FORMAT1_SUFFIXES for path in known) else []
    if split == "train" and is_only_split and not (subset or _has_data_files_card(directory)):
        found = _find_training_files(directory.resolve())
        skipped = {path for path in known if get_format_suffix(path) in _DATA_SUFFIXES} - {*found}
        files = [path for path in dict.fromkeys(known + found) if path not in skipped]
        if found and files != known:
            _check_formats(directory, files)
            get_logger().info("Reading %d files of %s: %s.", len(files), directory, _format_names(files))
            return files
    return known if is_text and all(get_format_suffix(path) in FILE_SUFFIXES for path in known) else []


def _is_evaluation_split(relative_path: str) -> bool:
    """The first keyword decides, so train/test_cases.jsonl is training data."""
    keyword = _SPLIT_KEYWORD.search(relative_path.lower())
    return keyword is not None and not keyword[1].startswith("train")


def _has_data_files_card(directory: Path) -> bool:
    """Whether README.md's front matter says which files each split has."""
    card = directory / "README.md"
    return card.is_file() and bool(_DATA_FILES_CARD.match(card.read_bytes()))


def _find_training_files(directory: Path) -> list[Path]:
    """Skips hidden files, and the run and model directories that may lie beside the data."""
    paths = [Path(name) for name in sorted(glob.glob("**", root_dir=directory, recursive=True))]
    outputs = {path.parent for path in paths if path.name in ("args.json", "config.json")} - {Path()}
    return [
        directory / path
        for path in paths
        if get_format_suffix(path) in _DATA_SUFFIXES
        and not (_is_evaluation_split(path.as_posix()) or _METADATA_FILE.fullmatch(path.name))
        and not any(parent in outputs or parent.name.startswith("__") for parent in path.parents)
        and (directory / path).is_file()
    ]


def _check_formats(directory: Path, files: list[Path]) -> None:
    """Any text file parses as prompts, so a .txt beside other formats may be notes as well as data."""
    is_mixed = len(set(map(get_format_suffix, files))) > 1
    accepted = {*FILE_SUFFIXES} - ({".txt"} if is_mixed else set())
    if doubtful := [path for path in files if get_format_suffix(path) not in accepted]:
        message = (
            f"{directory} has {_format_names(files)}, of which {_format_names(doubtful)} may not be training data or "
            "cannot be read. Give --dataset the files to train on, or a glob."
        )
        raise add_format1_note(UserError(message))


def _format_names(files: list[Path]) -> str:
    return ", ".join(path.name for path in files[:20]) + (", ..." if len(files) > 20 else "")
