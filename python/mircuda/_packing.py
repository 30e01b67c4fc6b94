"""From matrices to packed weights in a PyTorch tensor."""

from collections.abc import Callable, Sequence
from ctypes import byref, pointer
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _structs
from ._gpu import Gpu
from ._library import OUT_OF_MEMORY, ArgumentError, Error, Handle, function
from ._matrix import Matrix, check_range


class Part(NamedTuple):
    """A piece of a module's packed tensor: weights or a bank, or without a handle a plain array."""

    memory: Tensor
    handle: Handle | None = None


class Source:
    """Matrices that share an input, and the columns of them to pack."""

    def __init__(
        self, matrices: Sequence[Matrix], gated: bool = False, columns: range | None = None
    ) -> None:
        most = _structs.MAX_JOINED
        if not 1 <= len(matrices) <= most or not all(isinstance(x, Matrix) for x in matrices):
            got = [type(x).__name__ for x in matrices[: most + 1]]
            raise ArgumentError(f"matrices: expected 1 to {most} of mircuda.Matrix, got {got}")
        self.matrices = matrices
        self.gated = gated
        self.columns = check_range("columns", columns, matrices[0].inputs)

    def params(self, **more: Any) -> Any:
        return byref(
            _structs.WeightsParams(
                matrices=tuple(pointer(matrix._struct) for matrix in self.matrices),
                gated=self.gated,
                first_input=self.columns.start,
                input_count=len(self.columns),
                **more,
            )
        )

    def check_device(self, gpu: Gpu) -> None:
        for owner in (owner for matrix in self.matrices for owner in matrix._owners):
            if isinstance(owner, Tensor) and owner.is_cuda and owner.device != gpu.device:
                raise ArgumentError(
                    f"matrices: expected tensors on the CPU or {gpu.device}, got {owner.device}"
                )


class Layout:
    """The layout that holds one source, or any one of a bank's. It needs no GPU."""

    def __init__(self, *sources: Source) -> None:
        self.sources = sources
        self.handle = Handle("layout", None, sources[0].params())
        for source in sources[1:]:
            function("layout_merge")(self.handle, Handle("layout", None, source.params()))
        self.inputs: int = function("layout_inputs")(self.handle)
        self.outputs: int = function("layout_outputs")(self.handle)
        self.nbytes: int = function("layout_bytes")(self.handle) * len(sources)

    def pack(self, gpu: Gpu, memory: Tensor) -> Part:
        (source,) = self.sources
        source.check_device(gpu)
        params = source.params(**_destination(gpu, memory))
        return Part(memory, _make_room_for(Handle, "weights", gpu.handle, params))

    def pack_bank(self, gpu: Gpu, memory: Tensor, first_expert: int) -> Part:
        params = _structs.BankParams(
            layout=self.handle.address,
            first_expert=first_expert,
            experts=len(self.sources),
            **_destination(gpu, memory),
        )
        bank = Handle("bank", gpu.handle, byref(params))
        for expert, source in enumerate(self.sources, first_expert):
            source.check_device(gpu)
            _make_room_for(function("bank_fill"), bank, expert, source.params(stream=params.stream))
        return Part(memory, bank)


def _make_room_for(pack: Callable[..., Any], *arguments: object) -> Any:
    """The library stages tensors in memory from the driver, and PyTorch may have cached it all."""
    try:
        return pack(*arguments)
    except Error as error:
        if error.status != OUT_OF_MEMORY:
            raise
    torch.cuda.empty_cache()
    return pack(*arguments)


def _destination(gpu: Gpu, memory: Tensor) -> dict[str, int]:
    return {
        "memory": memory.data_ptr(),
        "memory_bytes": memory.nbytes,
        "stream": gpu.current_stream(),
    }
