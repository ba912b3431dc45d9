"""One CUDA graph of the decoding step for each padded batch size, captured on first use and kept across rollouts."""

import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

MIN_FREE_BYTES = 4 * 2**30  # a capture allocates from the driver, and cannot reclaim what PyTorch has cached

warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")


def get_padded_size(row_count: int) -> int:
    """Return 8, a multiple of 16 up to 64, or a multiple of 32."""
    multiple = 8 if row_count <= 8 else 16 if row_count <= 64 else 32
    return row_count + -row_count % multiple


class CudaGraphs:
    def __init__(self, device: torch.device, max_size: int) -> None:
        """Batches larger than `max_size` run eagerly."""
        self._device, self._max_size, self._stream = device, max_size, torch.cuda.Stream(device)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._addresses: list[int] = []
        self.detects_syncs = False  # for the start-up check only, because the setting acts on every thread

    def bind_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Drop the graphs if any of the tensors that a step reads has moved since the last call."""
        if (addresses := [tensor.data_ptr() for tensor in tensors]) != self._addresses:
            self._graphs.clear()
            self._addresses = addresses

    def run(self, padded_size: int, step: Callable[[], None]) -> None:
        """Run `step` once: by its graph, or else eagerly, which compiles its kernels, before it is captured."""
        if graph := self._graphs.get(padded_size):
            graph.replay()
        elif padded_size > self._max_size:
            step()
        else:
            caller = torch.cuda.current_stream(self._device)
            self._stream.wait_stream(caller)
            try:
                with torch.cuda.stream(self._stream):
                    step()
                    self._capture(padded_size, step)
            finally:
                caller.wait_stream(self._stream)

    def _capture(self, padded_size: int, step: Callable[[], None]) -> None:
        """Unlike `torch.cuda.graph`, this empties the allocator's cache only when that is needed."""
        if not self._graphs or torch.cuda.mem_get_info(self._device)[0] < MIN_FREE_BYTES:
            torch.cuda.empty_cache()  # which also frees the memory of dropped graphs
        memory_pool = next((graph.pool() for graph in self._graphs.values()), None)
        graph, sync_mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        graph.capture_begin(memory_pool, capture_error_mode="thread_local")
        try:
            if self.detects_syncs:  # raise before the call that would invalidate the capture
                torch.cuda.set_sync_debug_mode("error")
            step()
        except torch.OutOfMemoryError:
            self._max_size = padded_size - 1
            return
        finally:
            torch.cuda.set_sync_debug_mode(sync_mode)
            graph.capture_end()
        self._graphs[padded_size] = graph
