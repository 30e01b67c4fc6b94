"""An RMS norm as a launch of its own, which unlike PyTorch's keeps a chain of launches whole."""

import ctypes
from ctypes import byref, c_char_p, c_float, c_int32, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from .. import _gpu, _structs
from .._library import Handle, function
from ._refusal import Refusal

_VECTOR, _WARP, _MOST_THREADS = 8, 32, 1024


class _Args(ctypes.Structure):
    _fields_ = _structs._fields(
        (c_void_p, "input residual weight output"),
        (c_int32, "vectors"),
        (c_float, "epsilon weight_offset"),
    )


@cache
def _load(device: Handle, dtype: torch.dtype) -> c_void_p:
    text = Path(__file__).with_suffix(".cu").read_bytes()
    params = _structs.KernelParams(
        source=_structs.Source(b"norm.cu", text),
        options=(c_char_p * 1)(b"-DHALF"),
        option_count=dtype == torch.float16,
    )
    entry, kernel = (
        _structs.Export(b"rms_norm", b"norm_args", None, ctypes.sizeof(_Args)),
        c_void_p(),
    )
    function("kernel_load")(device, byref(entry), byref(params), byref(kernel))
    return kernel


class Norm:
    def __init__(self, weight: Tensor, epsilon: float, adds_one: bool) -> None:
        if len(weight) % _VECTOR or weight.data_ptr() % 16 or not weight.is_contiguous():
            raise Refusal("a norm's weight is not made of aligned vectors")
        self.weight, self.epsilon, self.adds_one = weight.detach(), epsilon, adds_one
        self._gpu = _gpu.open_gpu(weight.device)
        self._kernel = _load(self._gpu.handle, weight.dtype)

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Adds `residual` to the result. It and `out` are dense, and otherwise like `x`."""
        x = x.contiguous()
        out = torch.empty_like(x) if out is None else out
        width = self.weight.shape[0]
        assert (x.shape[-1], x.dtype) == (width, self.weight.dtype)
        assert residual is None or (residual.shape == x.shape and residual.is_contiguous())
        pointers = (y if y is None else y.data_ptr() for y in (x, residual, self.weight, out))
        self.launch(
            x.numel() // width, _Args(*pointers, width // _VECTOR, self.epsilon, self.adds_one)
        )
        return out

    def launch(self, rows: int, args: _Args) -> None:
        threads = min(args.vectors + -args.vectors % _WARP, _MOST_THREADS)
        launch = _structs.Launch(
            grid=(rows,), block=(threads,), stream=self._gpu.current_stream(), chained=True
        )
        function("kernel_launch")(self._kernel, byref(launch), byref(args))
