"""The output head whose top k is exact."""

from ctypes import byref

import torch
from torch import Tensor

from . import _gpu, _ops, _structs
from ._library import DTYPES, ArgumentError, Handle, encode, function, positive
from ._matrix import Matrix, check_matrix_shape
from ._module import PackedModule
from ._ops import Operand, Packed, needs_op
from ._packing import Layout, Source


class Head(PackedModule):
    """input [..., K] -> the int32 ids and float32 logits of the best rows, each [..., top_k].

    Args:
        weight: [N, K] in 16 bits, on a GPU. It is shared, not copied, and must not change.
        quantized: The same weights for the first pass, with the head's bias if it has one. The
            default is Matrix.quantize_fp8(weight).
        vocabulary_offset: Is added to every id, for a shard.
        max_tokens: As in Linear. Scratch takes about 12 bytes for each token and row.
    """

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
        layout = Layout(Source([quantized or Matrix.quantize_fp8(weight)]))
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
        super().__init__(Packed(gpu, layout.nbytes), weight.dtype)
        self.register_buffer("weight", weight, persistent=False)
        self.top_k = top_k
        first_pass = layout.pack(gpu, self.packed)
        error_norms = gpu.allocator(torch.float32)(layout.outputs)
        weights = _structs.HeadWeights(
            first_pass.address, weight.data_ptr(), error_norms.data_ptr()
        )
        function("head_measure")(prepared, byref(weights), gpu.current_stream())
        # Like packed weights, the norms are then ready for a call on any stream.
        function("stream_synchronize")(gpu.handle, gpu.current_stream())
        self._run = self._owner.bind(
            prepared,
            _structs.HeadCall(weights=weights),
            max_tokens,
            [Operand("input", weight.dtype, layout.inputs)],
            [Operand("ids", torch.int32, top_k), Operand("logits", torch.float32, top_k)],
            (first_pass, weight, error_norms),
        )

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        best: tuple[Tensor, Tensor]
        best = _ops.head(input, self.packed, self.top_k) if needs_op(input) else self._run(input)
        return best

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}"
