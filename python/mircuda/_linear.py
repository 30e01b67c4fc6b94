"""The linear layer, and the embedding that reads the same packed weights."""

from collections.abc import Sequence
from ctypes import byref

import torch
from torch import Tensor

from . import _gpu, _ops, _structs
from ._library import (
    ACTIVATIONS,
    DTYPES,
    FP8_INPUTS,
    Activation,
    Fp8Input,
    Handle,
    encode,
    positive,
)
from ._matrix import Matrix
from ._module import PackedModule, WeightInfo
from ._ops import MAX_TOKENS, Operand
from ._packing import Layout, Part


class Linear(PackedModule):
    """input [..., K] -> [..., N]. Several matrices run joined, and their outputs follow each other.

    Args:
        activation: Combines a gate and an up matrix; "relu_squared" takes a single matrix.
        columns: The inputs to pack, for a shard. Only the one from 0 adds bias and residual.
        residual: Calls pass a tensor to add to the output.
        max_tokens: Kernels are prepared for this many tokens. Longer inputs run in pieces.
    """

    def __init__(
        self,
        *matrices: Matrix,
        dtype: torch.dtype = torch.bfloat16,
        device: _gpu.Device = "cuda",
        activation: Activation | None = None,
        activation_limit: float = 0,
        columns: range | None = None,
        residual: bool = False,
        batch_invariant: bool = False,
        fp8_input: Fp8Input | None = None,
        max_tokens: int = MAX_TOKENS,
    ) -> None:
        activation_number = encode("activation", activation, ACTIVATIONS)
        layout = Layout(matrices, activation not in (None, "relu_squared"), columns)
        gpu = _gpu.open_gpu(device)
        params = _structs.LinearParams(
            layout=layout.handle.address,
            input_dtype=encode("dtype", dtype, DTYPES),
            max_tokens=positive("max_tokens", max_tokens),
            activation=activation_number,
            activation_limit=activation_limit,
            residual=residual,
            batch_invariant=batch_invariant,
            fp8_input=encode("fp8_input", fp8_input, FP8_INPUTS),
        )
        prepared = Handle("linear", gpu.handle, byref(params))
        weights = layout.pack(gpu, gpu.allocator(torch.uint8)(layout.nbytes))
        operation = _ops.register(
            gpu,
            prepared,
            params,
            _structs.LinearCall(),
            weights.memory,
            {"weights": weights},
            [Operand("input", dtype, layout.inputs), Operand("residual", dtype, layout.outputs)],
            [Operand("output", dtype, layout.outputs)],
        )
        super().__init__(operation, weights.memory, dtype)
        self.in_features, self.out_features = layout.inputs, layout.outputs
        self._layout, self._weights = layout.handle, weights

    @property
    def weight(self) -> WeightInfo:
        return WeightInfo(self.packed.device, self.dtype, (self.out_features, self.in_features))

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        output: Tensor = self._call(_ops.linear, input, residual)
        return output

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class Embedding(PackedModule):
    """ids [...] -> the matrix's rows [..., K]. An id out of range gives zeros."""

    def __init__(
        self, matrix: Matrix, *, dtype: torch.dtype = torch.bfloat16, device: _gpu.Device = "cuda"
    ) -> None:
        layout, gpu = Layout([matrix]), _gpu.open_gpu(device)
        weights = layout.pack(gpu, gpu.allocator(torch.uint8)(layout.nbytes))
        self._prepare(layout.handle, weights, dtype, (layout.outputs, layout.inputs))

    @classmethod
    def tied_to(cls, linear: Linear) -> "Embedding":
        """An embedding that shares the layer's packed weights."""
        tied = cls.__new__(cls)
        tied._prepare(linear._layout, linear._weights, linear.dtype, linear.weight.shape)
        return tied

    def _prepare(
        self, layout: Handle, weights: Part, dtype: torch.dtype, shape: Sequence[int]
    ) -> None:
        gpu = _gpu.open_gpu(weights.memory.device)
        params = _structs.DequantizeParams(
            layout=layout.address, output_dtype=encode("dtype", dtype, DTYPES)
        )
        operation = _ops.register(
            gpu,
            Handle("dequantize", gpu.handle, byref(params)),
            params,
            _structs.DequantizeCall(id_dtype=DTYPES[torch.int64]),
            weights.memory,
            {"weights": weights},
            [Operand("ids", torch.int64)],
            [Operand("output", dtype, shape[1])],
        )
        super().__init__(operation, weights.memory, dtype)
        self.num_embeddings, self.embedding_dim = shape

    @property
    def weight(self) -> WeightInfo:
        return WeightInfo(self.packed.device, self.dtype, (self.num_embeddings, self.embedding_dim))

    def forward(self, ids: Tensor) -> Tensor:
        output: Tensor = self._call(_ops.embedding, ids.long() if ids.dtype == torch.int32 else ids)
        return output

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
