"""vLLM's linear layers."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)

from .._library import UnsupportedError
from .._linear import Linear
from .._matrix import Matrix
from .._structs import MAX_JOINED
from ._method import PackingMethod
from ._stand_ins import Recorder


class MircudaLinearMethod(PackingMethod, LinearMethodBase):
    weights = ("weight",)
    _has_bias = False  # packed with the weights

    def unquantized_method(self) -> Any:
        return UnquantizedLinearMethod()

    def create_placeholders(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        self.unquantized_method().create_weights(layer, *arguments, **keywords)

    def read(self, layer: Any, recorder: Recorder) -> tuple[list[Matrix], range]:
        pieces = recorder.pieces(layer.weight)
        if not pieces or len({(x.matrix.inputs, x.columns) for x in pieces}) > 1:
            raise UnsupportedError("the model transposes, pads or interleaves its weights")
        if len(pieces) > MAX_JOINED:
            raise UnsupportedError(f"it joins more than {MAX_JOINED} matrices")
        columns = pieces[0].columns
        # Of the ranks that split the inputs, only the first adds the bias, for vLLM as for mircuda.
        is_first = not (columns.start or (isinstance(layer, RowParallelLinear) and layer.tp_rank))
        self._has_bias = layer.bias is not None and not layer.skip_bias_add and is_first
        matrices = [x.matrix.rows(x.rows) for x in pieces]
        if self.scheme:
            matrices = [x.quantized(self.scheme) if x.is_plain else x for x in matrices]
        if self._has_bias:
            biases = layer.bias.split([len(x.rows) for x in pieces])
            matrices = [x.with_bias(bias) for x, bias in zip(matrices, biases, strict=True)]
        return matrices, columns

    def make(self, weights: tuple[list[Matrix], range], **options: Any) -> Linear:
        return Linear(*weights[0], columns=weights[1], **options)

    def repack(self, layer: Any, weights: tuple[list[Matrix], range]) -> None:
        layer.mircuda.repack(*weights[0])

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._has_bias and bias is None:
            raise UnsupportedError(f"{layer.prefix}: the model calls it without its bias")
        output: Tensor = layer.mircuda.forward(x)
        return output if bias is None or self._has_bias else output + bias


register_weight_loader_v2_supported_method(MircudaLinearMethod)
