"""A decode step as a graph, with the cache and the other memory that it works in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._cuda import Recorder
from ._head import Output
from ._request import Request

_SPARE_POSITIONS = 256


def capacity_for(batch: int, length: int, final_length: int) -> int:
    """One of few sizes, so that graphs are reused. Most calls stop long before their limit."""
    needed = min(max(final_length, length), length + max(_SPARE_POSITIONS, length // 4))
    step = max(2048 // batch, 128, 1 << max(needed.bit_length() - 3, 0))
    return needed + -needed % step


class Stepper(ABC):
    """Serves one call at a time. It is handed the model, which must not be kept alive by it."""

    def __init__(self, request: Request, recorder: Recorder) -> None:
        self.batch, self.device = request.batch, request.input_ids.device
        self.capacity = capacity_for(request.batch, request.length, request.final_length)
        self.length = 0  # of the cache's contents
        self.tokens = torch.zeros(self.batch, dtype=torch.int64, device=self.device)
        self.replay: Callable[[], None] | None = None
        self._recorder = recorder

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def start(self, model: Any, request: Request) -> Output:
        """Takes in the prompt."""

    @abstractmethod
    def run(self, model: Any) -> None:
        """Enqueues a step from `tokens`, and leaves its result for output()."""

    @abstractmethod
    def output(self) -> Output: ...

    @abstractmethod
    def grow(self) -> None:
        """Moves the contents to memory for `capacity` positions."""

    @abstractmethod
    def export(self, cache: Any, length: int) -> None:
        """Brings transformers' cache up to `length`, which is at most one step ago."""

    def may_run_ahead(self, request: Request) -> bool:
        """Whether a step that turns out to be one too many does no harm."""
        return True

    def record(self, model: Any) -> None:
        self.replay = self._recorder.record(lambda: self.run(model))

    def step(self, model: Any, request: Request, tokens: Tensor) -> Output:
        if self.length == self.capacity:
            self.replay = None
            final_length = max(request.final_length, self.length + 1)
            self.capacity = capacity_for(self.batch, self.length + 1, final_length)
            self.grow()
            self.record(model)
        assert self.replay
        self.tokens.copy_(tokens)
        self.replay()
        self.length += 1
        return self.output()


def extend(cache: Any, index: int, end: int, read: Callable[[int], tuple[Tensor, Tensor]]) -> None:
    """Appends to a layer of a DynamicCache. `read` gives keys and values from a position on."""
    layer = cache.layers[index] if index < len(cache.layers) else None
    start = 0 if layer is None else layer.get_seq_length()
    if layer is not None and layer.is_sliding:
        skipped = max(end - start - layer.sliding_window + 1, 0)
        layer.cumulative_length += skipped
        start += skipped
    if start < end:
        cache.update(*read(start), index)


def release(cache: Any) -> None:
    """Frees a DynamicCache that nobody will see again, but that generate() still holds."""
    cache.layers.clear()
