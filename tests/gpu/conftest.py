"""These tests need a GPU, and no network or weights."""

import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    yield
    gc.collect()
    torch.cuda.empty_cache()
