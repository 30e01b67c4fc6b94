"""From matrices to packed weights in a PyTorch tensor."""

from collections.abc import Callable, Sequence
from ctypes import byref, pointer
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import _structs
from ._gpu import Gpu
from ._library import OUT_OF_MEMORY, ArgumentError, Borrowed, Error, Handle, function
from ._matrix import Matrix, check_range

Result = TypeVar("Result")


class Part(NamedTuple):
    """Where a packed tensor holds weights or a bank, or without a handle a plain array."""

    memory: Tensor
    handle: Handle | Borrowed | None = None


class Layout:
    """Matrices that share an input, and the columns of them to pack. It needs no GPU."""

    def __init__(
        self, matrices: Sequence[Matrix], gated: bool = False, columns: range | None = None
    ) -> None:
        most = _structs.MAX_JOINED
        if not 1 <= len(matrices) <= most or not all(isinstance(x, Matrix) for x in matrices):
            got = [type(x).__name__ for x in matrices[: most + 1]]
            raise ArgumentError(f"matrices: expected 1 to {most} of mircuda.Matrix, got {got}")
        self.matrices, self.gated = matrices, gated
        self.columns = check_range("columns", columns, matrices[0].inputs)
        self._fields = {
            "matrices": tuple(pointer(matrix._struct) for matrix in matrices),
            "gated": gated,
            "first_input": self.columns.start,
            "input_count": len(self.columns),
        }
        self.handle = Handle("layout", None, byref(_structs.WeightsParams(**self._fields)))
        self.inputs: int = function("layout_inputs")(self.handle)
        self.outputs: int = function("layout_outputs")(self.handle)
        self.nbytes: int = function("layout_bytes")(self.handle)

    def _params(self, **to: int) -> Any:
        return byref(_structs.WeightsParams(**self._fields, **to))

    def pack(self, gpu: Gpu, memory: Tensor) -> Part:
        def create(**to: int) -> Handle:
            return Handle("weights", gpu.handle, self._params(**to))

        if gpu.is_described:
            function("layout_warm")(gpu.handle, self.handle)
            return Part(memory)
        return Part(memory, pack_into(memory, gpu, self.matrices, create))

    def repack(self, gpu: Gpu, part: Part) -> None:
        def repack(**to: int) -> None:
            function("weights_repack")(part.handle, self._params(**to))

        gpu.wait()
        pack_into(part.memory, gpu, self.matrices, repack)


def pack_into(
    memory: Tensor, gpu: Gpu, matrices: Sequence[Matrix], create: Callable[..., Result]
) -> Result:
    """Calls `create`, which packs the matrices, with the fields that say where to."""
    for owner in (owner for matrix in matrices for owner in matrix._owners):
        if isinstance(owner, Tensor) and owner.is_cuda and owner.device != gpu.device:
            raise ArgumentError(
                f"matrices: expected tensors on the CPU or {gpu.device}, got {owner.device}"
            )
    stream = gpu.current_stream()
    to = {"memory": memory.data_ptr(), "memory_bytes": memory.nbytes, "stream": stream}
    try:
        return create(**to)
    except Error as error:
        if error.status != OUT_OF_MEMORY:
            raise
    # The library stages tensors in memory from the driver, and PyTorch may have cached it all.
    torch.cuda.empty_cache()
    return create(**to)
