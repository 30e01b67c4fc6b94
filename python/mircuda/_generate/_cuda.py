"""What generating needs of torch.cuda: graphs, reading behind a busy stream, and free memory."""

import threading
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

# Held while drawing random numbers, and while a capture has set the generator's state aside.
generator_lock = threading.Lock()
_capture_lock = threading.Lock()


@cache
def _capture_stream(device: torch.device, replayed_on: int) -> torch.cuda.Stream:
    """Graphs captured on one stream share cuBLAS's workspace, so they must not run at once.

    PyTorch deals out streams from small pools, and programs seldom draw on this one.
    """
    return torch.cuda.Stream(device, priority=-1)


@cache
def _reading_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Recorder:
    """Makes graphs for one stream. They share their memory, so none may leave a result in it."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self._stream = _capture_stream(device, stream)
        self._generator = torch.cuda.default_generators[device.index]
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        """Unlike torch.cuda.graph, this neither waits for the device nor empties the allocator."""
        graph = torch.cuda.CUDAGraph()
        with _capture_lock, torch.cuda.stream(self._stream):
            self._begin(graph)
            try:
                work()
            finally:
                graph.capture_end()
            self._latest = graph
        replay: Callable[[], None] = graph.replay
        return replay

    def _begin(self, graph: torch.cuda.CUDAGraph) -> None:
        """A capture bars all threads from the generator's state, so it is handed a spare one."""
        pool = None if self._latest is None else self._latest.pool()
        with generator_lock:
            state = self._generator.graphsafe_get_state()
            self._generator.graphsafe_set_state(state.clone_state())
            try:
                # In any other mode, freeing an unrelated object could spoil the capture.
                graph.capture_begin(pool, capture_error_mode="relaxed")
            finally:
                self._generator.graphsafe_set_state(state)


class Reader:
    """Reads what was computed before mark(), without waiting for the work enqueued since."""

    def __init__(self, device: torch.device) -> None:
        self._work, self._stream = torch.cuda.current_stream(device), _reading_stream(device)
        self._event = torch.cuda.Event()

    def mark(self) -> None:
        self._event.record(self._work)

    def read(self, tensor: Tensor) -> Tensor:
        self._event.synchronize()
        with torch.cuda.stream(self._stream):
            return tensor.cpu()


def is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def total_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)
