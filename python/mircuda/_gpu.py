"""A GPU as both the library and PyTorch know it. All memory comes from PyTorch's allocator."""

from collections.abc import Callable
from ctypes import byref
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar, TypeAlias

import torch

from . import _structs
from ._library import ArgumentError, Handle, function

Device: TypeAlias = "torch.device | str | int"


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    handle: Handle
    current_stream: Callable[[], int]
    is_described: ClassVar[bool] = False

    def allocator(self, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
        """Takes a shape. This is quicker than torch.empty with its keywords."""
        allocate: Callable[..., torch.Tensor]
        allocate = torch.empty(0, dtype=dtype, device=self.device).new_empty
        return allocate

    def wait(self) -> None:
        """Until the current stream's work has finished."""
        function("stream_synchronize")(self.handle, self.current_stream())

    def release_staging(self) -> None:
        """Frees the memory that packing keeps for the next layer."""
        function("pool_trim")(self.handle, 0)


class _DescribedGpu(Gpu):
    """Layers compile their kernels for it, but pack nothing, and their results are zeros."""

    is_described = True

    def allocator(self, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
        if dtype != torch.uint8:
            return super().allocator(dtype)
        # Packed weights take no room.
        return lambda shape: torch.empty((), dtype=dtype, device=self.device).expand(shape)

    def wait(self) -> None:
        pass

    def release_staging(self) -> None:
        pass


_described: Gpu | None = None


def describe(architecture: int) -> Gpu:
    """From now on, any card of this architecture stands for every device. Tensors are the CPU's."""
    global _described
    handle = Handle("device", byref(_structs.DeviceParams(architecture=architecture)))
    _described = _DescribedGpu(torch.device("cpu"), handle, lambda: 0)
    return _described


@cache
def _open_handle(ordinal: int) -> Handle:
    """Never closed, since a captured graph may outlive the layers whose kernels it runs."""
    return Handle("device", byref(_structs.DeviceParams(ordinal=ordinal)))


def open_gpu(device: Device) -> Gpu:
    if _described:
        return _described
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        raise ArgumentError(f"device: expected a CUDA device, got {device}")
    ordinal = device.index
    if ordinal is None:
        # Without a GPU, the library's message says best what is missing.
        ordinal = torch.cuda.current_device() if torch.cuda.is_available() else 0
    handle = _open_handle(ordinal)
    torch.cuda.init()
    # torch.cuda.current_stream() would take longer than all the rest of a call.
    current_stream = partial(torch._C._cuda_getCurrentRawStream, ordinal)
    return Gpu(torch.device("cuda", ordinal), handle, current_stream)
