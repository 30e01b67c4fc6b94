"""The kernels of _glue.cu. Unlike PyTorch's, they keep a chain of launches whole."""

import ctypes
from ctypes import byref, c_char_p, c_float, c_int32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _gpu, _structs
from .._library import Handle, function
from ._refusal import require

_VECTOR, _WARP, _MOST_THREADS, _PROMPT_THREADS = 8, 32, 1024, 512


class _NormArgs(ctypes.Structure):
    names = (b"rms_norm", b"norm_args")
    _fields_ = _structs._fields(
        (c_void_p, "input residual weight output"),
        (c_int32, "vectors"),
        (c_float, "epsilon weight_offset"),
    )


class _PromptArgs(ctypes.Structure):
    names = (b"take_prompt", b"prompt_args")
    _fields_ = _structs._fields(
        (c_void_p, "qkv keys values angles query_weight key_weight"),
        (c_int32, "length slots heads kv_heads size"),
        (c_float, "epsilon weight_offset"),
    )


@cache
def _load(device: Handle, dtype: torch.dtype, args: Any) -> c_void_p:
    params = _structs.KernelParams(
        source=_structs.Source(b"glue.cu", Path(__file__).with_suffix(".cu").read_bytes()),
        options=(c_char_p * 1)(b"-DHALF"),
        option_count=dtype == torch.float16,
    )
    entry, kernel = _structs.Export(*args.names, None, ctypes.sizeof(args)), c_void_p()
    function("kernel_load")(device, byref(entry), byref(params), byref(kernel))
    return kernel


class Kernels:
    """Those of the file that take these structs, compiled for this type and device."""

    ARGUMENTS: tuple[type[ctypes.Structure], ...]

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype, self._gpu = dtype, _gpu.open_gpu(device)
        self._kernels = {x: _load(self._gpu.handle, dtype, x) for x in self.ARGUMENTS}

    def launch(self, blocks: int, threads: int, args: ctypes.Structure) -> None:
        launch = _structs.Launch(
            grid=(blocks,), block=(threads,), stream=self._gpu.current_stream(), chained=True
        )
        function("kernel_launch")(self._kernels[type(args)], byref(launch), byref(args))


class Glue(Kernels):
    """Tensors are dense, and of its type on its device."""

    ARGUMENTS = (_NormArgs, _PromptArgs)

    def take_prompt(
        self, qkv: Tensor, caches: Tensor, angles: Tensor, norms: "tuple[Norm, Norm] | None"
    ) -> None:
        """Norms and rotates q and k in place, and starts a layer of a KvCache with k and v."""
        (batch, length, width), (_, rows, slots, kv_heads, size) = qkv.shape, caches.shape
        assert batch == rows and length <= min(slots, len(angles)) and qkv.is_contiguous()
        args = _PromptArgs(
            qkv=qkv.data_ptr(),
            keys=caches.data_ptr(),
            values=caches.data_ptr() + caches.nbytes // 2,
            angles=angles.data_ptr(),
            length=length,
            slots=slots,
            heads=width // size - 2 * kv_heads,
            kv_heads=kv_heads,
            size=size,
        )
        if norms:
            args.query_weight, args.key_weight = (x.weight.data_ptr() for x in norms)
            args.epsilon, args.weight_offset = norms[0].epsilon, norms[0].adds_one
        self.launch(batch * length, _PROMPT_THREADS, args)


class Norm:
    """An RMS norm, for a layer to fuse or as a launch of its own."""

    def __init__(self, glue: Glue, weight: Tensor, epsilon: float, adds_one: bool) -> None:
        require(weight.dtype == glue.dtype, f"a norm is in {weight.dtype}")
        is_aligned = not len(weight) % _VECTOR and not weight.data_ptr() % 16
        require(is_aligned and weight.is_contiguous(), "a norm is not made of aligned vectors")
        self.weight, self.epsilon, self.adds_one = weight.detach(), epsilon, adds_one
        self._glue = glue

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Adds `residual` to the result. It and `out` are dense, and otherwise like `x`."""
        x, width = x.contiguous(), self.weight.shape[0]
        out = torch.empty_like(x) if out is None else out
        assert (x.shape[-1], x.dtype) == (width, self.weight.dtype)
        assert residual is None or (residual.shape == x.shape and residual.is_contiguous())
        pointers = (y if y is None else y.data_ptr() for y in (x, residual, self.weight, out))
        args = _NormArgs(*pointers, width // _VECTOR, self.epsilon, self.adds_one)
        threads = min(args.vectors + -args.vectors % _WARP, _MOST_THREADS)
        self._glue.launch(x.numel() // width, threads, args)
        return out
