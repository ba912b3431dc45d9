"""Datasets that are known by name, with their subsets and preprocessing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from swift.utils.errors import UserError
from swift.utils.hub import HUGGING_FACE, MODELSCOPE


@dataclass
class SubsetDataset:
    """`name` is what follows the colon in `--dataset`, and `subset` the hub's configuration."""

    name: str | None = None
    subset: str = "default"
    split: Sequence[str] | None = None
    preprocess_func: Callable[..., Any] | None = None


@dataclass
class DatasetMeta:
    ms_dataset_id: str | None = None
    hf_dataset_id: str | None = None
    dataset_path: str | None = None
    dataset_name: str | None = None
    subsets: Sequence[SubsetDataset | str] = ("default",)
    split: Sequence[str] = ("train",)
    preprocess_func: Callable[..., Any] | None = None
    tags: Sequence[str] = ()
    help: str | None = None

    @property
    def names(self) -> list[str]:
        """What it answers to. One that has a name of its own leaves the ids and the path to others."""
        places = [self.ms_dataset_id, self.hf_dataset_id, self.dataset_path and _resolved(self.dataset_path)]
        return [self.dataset_name] if self.dataset_name else [place for place in places if place]

    def location(self, hub: str) -> str:
        """Its path, or its id on that hub, or else on the other."""
        ids = {HUGGING_FACE: self.hf_dataset_id, MODELSCOPE: self.ms_dataset_id}
        return self.dataset_path or next(prefix + str(ids[prefix]) for prefix in (hub, *ids) if ids[prefix])

    def select(self, wanted: list[str]) -> list[SubsetDataset]:
        """The subsets with these names, each with the dataset's splits and preprocessing unless it has its own."""
        subsets = [SubsetDataset(subset=item) if isinstance(item, str) else item for item in self.subsets]
        known = {item.name or item.subset: item for item in subsets}
        if not wanted and len(known) > 1 and "default" not in known:
            raise UserError(f"{self.names[0]} has the subsets {', '.join(known)}. Name one after a colon, or all.")
        if (wanted == ["all"] and "all" not in known) or (not wanted and len(known) == 1):
            wanted = list(known)
        chosen = [known.get(name, SubsetDataset(subset=name)) for name in wanted or ["default"]]
        return [
            replace(item, split=item.split or self.split, preprocess_func=item.preprocess_func or self.preprocess_func)
            for item in chosen
        ]


_REGISTERED: dict[str, DatasetMeta] = {}


def register_dataset(dataset_meta: DatasetMeta, *, exist_ok: bool = False) -> None:
    meta = dataset_meta
    if not (meta.dataset_path or meta.hf_dataset_id or meta.ms_dataset_id):
        raise UserError("A DatasetMeta needs dataset_path, hf_dataset_id or ms_dataset_id.")
    for name in meta.names:
        # One plugin file is run again by each rlhf_main of a process, and may say the same again.
        if not exist_ok and name in _REGISTERED and _identity(_REGISTERED[name]) != _identity(meta):
            raise UserError(f"The dataset {name} is registered already. Pass exist_ok=True to replace it.")
    _REGISTERED.update(dict.fromkeys(meta.names, meta))


def find_registered(name: str) -> DatasetMeta | None:
    """A folder that is named like a registered dataset is taken for a download of it."""
    path = Path(name).expanduser()
    if not path.exists():
        return _REGISTERED.get(name)
    by_last_part = {key.rpartition("/")[2]: meta for key, meta in _REGISTERED.items() if not meta.dataset_path}
    meta = _REGISTERED.get(_resolved(name)) or (by_last_part.get(path.resolve().name) if path.is_dir() else None)
    return replace(meta, dataset_path=name) if meta else _REGISTERED.get(name)


def _identity(meta: DatasetMeta) -> tuple[Any, ...]:
    function = meta.preprocess_func
    return meta.location(HUGGING_FACE), getattr(function, "__qualname__", type(function).__qualname__)


def _resolved(path: str) -> str:
    return str(Path(path).expanduser().resolve())
