"""The linear layer, and the embedding that reads the same packed weights."""

from collections.abc import Sequence
from ctypes import byref
from typing import Any

import torch
from torch import Tensor

from . import _gpu, _ops, _structs
from ._library import (
    ACTIVATIONS,
    DTYPES,
    Activation,
    Activations,
    Fp8Input,
    Handle,
    choose_activations,
    decode,
    encode,
    function,
)
from ._matrix import Matrix
from ._module import PackedModule, WeightInfo, fusion_fields
from ._ops import MAX_TOKENS, Operand
from ._packing import Layout, Part


class Linear(PackedModule):
    """input [..., K] -> [..., N]. Several matrices run joined, and their outputs follow each other.

    Args:
        activation: Combines a gate and an up matrix; "relu_squared" takes a single matrix.
        columns: The inputs to pack, for a shard. Only the one from 0 adds bias and residual.
        residual: Calls pass a tensor to add to the output.
        norm_epsilon: Turns on the RMS norm of the input. Calls pass its `norm_weight`.
        norm_adds_one: The norm multiplies by 1 + norm_weight, as in Gemma.
        output_dtype: float32, or by default `dtype`. It is the residual's too.
        activations: What large batches round the input to. None leaves it to the matrices.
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
        norm_epsilon: float | None = None,
        norm_adds_one: bool = False,
        output_dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
        activations: Activations | None = None,
        fp8_input: Fp8Input | None = None,
        max_tokens: int = MAX_TOKENS,
    ) -> None:
        activation_number = encode("activation", activation, ACTIVATIONS)
        layout = Layout(matrices, activation not in (None, "relu_squared"), columns)
        gpu = _gpu.open_gpu(device)
        params = _structs.LinearParams(
            layout=layout.handle.address,
            input_dtype=encode("dtype", dtype, DTYPES),
            output_dtype=encode("output_dtype", output_dtype or dtype, DTYPES),
            activation=activation_number,
            activation_limit=activation_limit,
            batch_invariant=batch_invariant,
            activations=choose_activations(activations, fp8_input),
            **fusion_fields(residual, norm_epsilon, norm_adds_one, max_tokens),
        )
        prepared = Handle("linear", gpu.handle, byref(params))
        weights = layout.pack(gpu, gpu.allocator(torch.uint8)(layout.nbytes))
        self._bind(prepared, params, layout.handle, weights, layout.gated, layout.columns)

    def _bind(
        self,
        prepared: Handle,
        params: _structs.LinearParams,
        layout: Handle,
        weights: Part,
        *cut: Any,
    ) -> None:
        """`cut` is what Layout takes beside the matrices."""
        inputs, outputs = function("layout_inputs")(layout), function("layout_outputs")(layout)
        dtype, output_dtype = (decode(x, DTYPES) for x in (params.input_dtype, params.output_dtype))
        description = _ops.register(
            _gpu.open_gpu(weights.memory.device),
            prepared,
            params,
            _structs.LinearCall(),
            weights.memory,
            {"weights": weights},
            [
                Operand("input", dtype, inputs),
                Operand("residual", output_dtype, outputs),
                Operand("norm_weight", dtype, shape=(inputs,)),
                Operand("prefetch", torch.uint8, shape=()),
            ],
            [Operand("out", output_dtype, outputs)],
        )
        super().__init__(description, weights.memory, dtype)
        self.in_features, self.out_features = inputs, outputs
        self._params, self._layout, self._weights, self._cut = params, layout, weights, cut

    def fused(
        self,
        *,
        residual: bool = False,
        norm_epsilon: float | None = None,
        norm_adds_one: bool = False,
        output_dtype: torch.dtype | None = None,
        max_tokens: int | None = None,
    ) -> "Linear":
        """A layer with these options instead, which shares this one's packed weights."""
        most = self._params.max_tokens if max_tokens is None else max_tokens
        params = self._params.changed(
            output_dtype=encode("output_dtype", output_dtype or self.dtype, DTYPES),
            **fusion_fields(residual, norm_epsilon, norm_adds_one, most),
        )
        prepared = Handle("linear", _gpu.open_gpu(self.packed.device).handle, byref(params))
        fused = Linear.__new__(Linear)
        fused._bind(prepared, params, self._layout, self._weights, *self._cut)
        return fused

    def repack(self, *matrices: Matrix) -> None:
        """Replaces the values in place, by matrices of the same shapes and formats."""
        Layout(matrices, *self._cut).repack(_gpu.open_gpu(self.packed.device), self._weights)

    @property
    def weight(self) -> WeightInfo:
        return WeightInfo(self.packed.device, self.dtype, (self.out_features, self.in_features))

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        *,
        norm_weight: Tensor | None = None,
        prefetch: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """`prefetch` is a later layer's `packed`, to fetch into L2. `out` may be `residual`."""
        output: Tensor = self._call(_ops.linear, input, residual, norm_weight, prefetch, out=out)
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
        description = _ops.register(
            gpu,
            Handle("dequantize", gpu.handle, byref(params)),
            params,
            _structs.DequantizeCall(id_dtype=DTYPES[torch.int64]),
            weights.memory,
            {"weights": weights},
            [Operand("ids", torch.int64)],
            [Operand("out", dtype, shape[1])],
        )
        super().__init__(description, weights.memory, dtype)
        self.num_embeddings, self.embedding_dim = shape

    @property
    def weight(self) -> WeightInfo:
        return WeightInfo(self.packed.device, self.dtype, (self.num_embeddings, self.embedding_dim))

    def forward(self, ids: Tensor, *, out: Tensor | None = None) -> Tensor:
        ids = ids.long() if ids.dtype == torch.int32 else ids
        output: Tensor = self._call(_ops.embedding, ids, out=out)
        return output

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
