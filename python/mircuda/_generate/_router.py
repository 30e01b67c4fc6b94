"""Shortens a model's own router in a CUDA graph, where its small kernels outlast the experts.

Outside a graph the host sets the pace, and PyTorch's calls are the quicker ones.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_int32, c_void_p
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _structs
from . import _cuda
from ._glue import Kernels

_MOST_COLUMNS, _ROUTING_THREADS = 512, 128


class _TopKArgs(ctypes.Structure):
    names = (b"top_k", b"top_k_args")
    _fields_ = _structs._fields((c_void_p, "input values indices"), (c_int32, "columns k is_f32"))


class _RoutingArgs(ctypes.Structure):
    names = (b"take_routing", b"routing_args")
    _fields_ = _structs._fields((c_void_p, "indices values ids weights"), (c_int32, "count is_f32"))


def _is_captured() -> bool:
    return not torch.compiler.is_compiling() and _cuda.is_capturing()


class RouterGlue(Kernels):
    ARGUMENTS = (_TopKArgs, _RoutingArgs)

    def _takes(self, x: Tensor, *dtypes: torch.dtype) -> bool:
        is_plain = type(x) is Tensor and not x.requires_grad and x.device == self._gpu.device
        return is_plain and x.dtype in dtypes and x.ndim > 0 and x.numel() > 0

    def top_k(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, **more: Any) -> Any:
        """torch.topk, or None where the kernel does not apply."""
        fits = self._takes(input, self.dtype, torch.float32) and dim in (-1, input.ndim - 1)
        if not (fits and largest and more.keys() <= {"sorted"}):
            return None
        input, columns = input.contiguous(), input.shape[-1]
        if not 0 < k <= columns <= _MOST_COLUMNS:
            return None
        values = input.new_empty(*input.shape[:-1], k)
        indices = torch.empty_like(values, dtype=torch.int64)
        pointers = (x.data_ptr() for x in (input, values, indices))
        args = _TopKArgs(*pointers, columns, k, input.dtype == torch.float32)
        self.launch(input.numel() // columns, columns, args)
        return torch.return_types.topk((values, indices))

    def routing(self, indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """In int32 and float32."""
        fits = _is_captured() and self._takes(indices, torch.int64)
        if not (fits and self._takes(values, self.dtype, torch.float32)):
            return indices.int(), values.float()
        indices, values = indices.contiguous(), values.reshape(indices.shape).contiguous()
        ids, weights = (torch.empty_like(indices, dtype=x) for x in (torch.int32, torch.float32))
        pointers = (x.data_ptr() for x in (indices, values, ids, weights))
        args = _RoutingArgs(*pointers, ids.numel(), values.dtype == torch.float32)
        self.launch(-(-args.count // _ROUTING_THREADS), _ROUTING_THREADS, args)
        return ids, weights


class _OwnTopK(TorchFunctionMode):
    def __init__(self, glue: RouterGlue) -> None:
        super().__init__()
        self._glue = glue

    def __torch_function__(
        self, function: Callable[..., Any], _: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        is_top_k = function in (torch.topk, Tensor.topk) and len(arguments) <= 4
        found = self._glue.top_k(*arguments, **keywords) if is_top_k else None
        return function(*arguments, **keywords) if found is None else found


@cache
def _subclass(kind: Any) -> type:
    @wraps(kind.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _is_captured():
            return kind.forward(self, *arguments, **keywords)
        with _OwnTopK(self._mircuda_glue):
            return kind.forward(self, *arguments, **keywords)

    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(kind.__name__, (kind,), names | {"forward": forward})


def shorten_router(block: nn.Module, glue: RouterGlue) -> None:
    """A hook would keep generate() from capturing the model, so the block gets a subclass."""
    if "_mircuda_glue" not in vars(block):
        kind: Any = type(block)
        block.__class__ = _subclass(kind)
    vars(block)["_mircuda_glue"] = glue
