"""The output head whose top k is exact."""

from ctypes import byref

import torch
from torch import Tensor

from . import _gpu, _ops, _structs
from ._library import DTYPES, ArgumentError, Handle, encode, function, positive
from ._matrix import Matrix, check_matrix_shape
from ._module import PackedModule
from ._ops import Operand
from ._packing import Layout, Part

MAX_TOP_K = 64


class Head(PackedModule):
    """input [..., K] -> the int32 ids and float32 logits of the best rows, each [..., top_k].

    Args:
        weight: [N, K] in 16 bits, on a GPU. It is shared, not copied, so a change needs repack().
        quantized: The same weights for the first pass, with the head's bias if it has one. The
            default is Matrix.quantize_fp8(weight).
        vocabulary_offset: Is added to every id, for a shard.
        max_tokens: As in Linear. Scratch takes about 12 bytes for each token and row.
    """

    weight: Tensor

    def __init__(
        self,
        weight: Tensor,
        quantized: Matrix | None = None,
        *,
        top_k: int = 1,
        vocabulary_offset: int = 0,
        max_tokens: int = 64,
    ) -> None:
        check_matrix_shape("weight", weight)
        gpu = _gpu.open_gpu(weight.device)
        weight = weight.detach().contiguous()
        layout = Layout([quantized or Matrix.quantize_fp8(weight)])
        shape = [layout.outputs, layout.inputs]
        if list(weight.shape) != shape:
            raise ArgumentError(f"weight: expected the shape {shape}, got {list(weight.shape)}")
        params = _structs.HeadParams(
            dtype=encode("weight", weight.dtype, DTYPES),
            layout=layout.handle.address,
            max_tokens=positive("max_tokens", max_tokens),
            top_k=positive("top_k", top_k),
            vocabulary_offset=vocabulary_offset,
        )
        prepared = Handle("head", gpu.handle, byref(params))
        sizes = [layout.nbytes, layout.outputs * torch.float32.itemsize]
        packed = gpu.allocator(torch.uint8)(sum(sizes))
        memory, error_norms = packed.split(sizes)
        parts = {"quantized": layout.pack(gpu, memory), "error_norms": Part(error_norms)}
        self._bind(prepared, params, layout.handle, packed, parts, weight)
        self._measure(gpu)

    def _measure(self, gpu: _gpu.Gpu) -> None:
        if first_pass := self._parts["quantized"].handle:  # a described GPU packs nothing
            error_norms = self._parts["error_norms"].memory
            weights = _structs.HeadWeights(
                first_pass.address, self.weight.data_ptr(), error_norms.data_ptr()
            )
            function("head_measure")(self._prepared, byref(weights), gpu.current_stream())
        # Like packed weights, the norms are then ready for a call on any stream.
        gpu.wait()

    def repack(self, quantized: Matrix | None = None) -> None:
        """After `weight` has been written to. `quantized` has the format that it had."""
        gpu = _gpu.open_gpu(self.weight.device)
        layout = Layout([quantized or Matrix.quantize_fp8(self.weight)])
        layout.repack(gpu, self._parts["quantized"])
        self._measure(gpu)

    def _bind(
        self,
        prepared: Handle,
        params: _structs.HeadParams,
        layout: Handle,
        packed: Tensor,
        parts: dict[str, Part],
        weight: Tensor,
    ) -> None:
        dtype, shape, top_k = weight.dtype, tuple(weight.shape), params.top_k
        description = _ops.register(
            _gpu.open_gpu(weight.device),
            prepared,
            params,
            _structs.HeadCall(),
            packed,
            parts,
            [Operand("input", dtype, shape[1]), Operand("weight", dtype, shape=shape)],
            [Operand("ids", torch.int32, top_k), Operand("logits", torch.float32, top_k)],
        )
        super().__init__(description, packed, dtype)
        self.register_buffer("weight", weight, persistent=False)
        self.top_k, self._params, self._layout, self._parts = top_k, params, layout, parts
        self._prepared = prepared

    def with_top_k(self, top_k: int) -> "Head":
        """A head that shares this one's weights."""
        params = self._params.changed(top_k=positive("top_k", top_k))
        prepared = Handle("head", _gpu.open_gpu(self.weight.device).handle, byref(params))
        head = Head.__new__(Head)
        head._bind(prepared, params, self._layout, self.packed, self._parts, self.weight)
        return head

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        best: tuple[Tensor, Tensor] = self._call(_ops.head, input, self.weight)
        return best

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}"
