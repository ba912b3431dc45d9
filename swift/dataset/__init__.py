"""Files and hub datasets to checked rows."""

from swift.dataset import builtin
from swift.dataset.loader import load_dataset
from swift.dataset.preprocessors import (
    AlpacaPreprocessor,
    AutoPreprocessor,
    MessagesPreprocessor,
    ResponsePreprocessor,
    RowPreprocessor,
)
from swift.dataset.registry import DatasetMeta, SubsetDataset, register_dataset

__all__ = [
    "AlpacaPreprocessor",
    "AutoPreprocessor",
    "DatasetMeta",
    "MessagesPreprocessor",
    "ResponsePreprocessor",
    "RowPreprocessor",
    "SubsetDataset",
    "builtin",
    "load_dataset",
    "register_dataset",
]
