"""A layer's weights as a checkpoint stores them."""

from collections.abc import Sequence
from ctypes import byref

import torch
from torch import Tensor

from . import _gpu, _structs
from ._library import (
    DTYPES,
    FORMATS,
    GLOBAL_SCALES,
    SCHEMES,
    Activations,
    ArgumentError,
    Fp8Input,
    GlobalScale,
    Handle,
    Quantize,
    choose_activations,
    decode,
    encode,
    function,
)

FP8_BLOCK = 128
_OWN_GROUP = ("mxfp4", "nvfp4", "plain")  # these, and their transposed forms, have a default


def check_range(name: str, part: range | None, size: int) -> range:
    """`part`, or all for None. The library would take an empty range for all, too."""
    if part is None:
        return range(size)
    if part.step != 1 or not 0 <= part.start < part.stop <= size:
        raise ArgumentError(f"{name}: expected a non-empty run within range({size}), got {part}")
    return part


def check_matrix_shape(name: str, tensor: Tensor) -> None:
    if tensor.ndim != 2:
        raise ArgumentError(f"{name}: expected [outputs, inputs], got {list(tensor.shape)}")


def describe_tensor(name: str, tensor: Tensor) -> _structs.Tensor:
    if tensor.device.type not in ("cpu", "cuda"):
        raise ArgumentError(f"{name}: expected a CPU or CUDA tensor, got one on {tensor.device}")
    return _structs.Tensor(
        data=tensor.data_ptr(),
        bytes=tensor.nbytes,
        dtype=encode(name, tensor.dtype, DTYPES),
        rank=tensor.ndim,
        shape=tensor.shape[: _structs.MAX_RANK],
        on_device=tensor.is_cuda,
    )


class Matrix:
    """N outputs by K inputs in one of the formats of docs/formats.md, on the CPU or a GPU.

    It borrows its tensors, and checks their types and shapes. Modules pack a copy. The keywords
    are the fields of mircuda/matrix.h.
    """

    def __init__(
        self,
        format: str,
        *,
        inputs: int,
        outputs: int,
        codes: Tensor,
        scales: Tensor | None = None,
        zeros: Tensor | None = None,
        offsets: Tensor | None = None,
        group_index: Tensor | None = None,
        bias: Tensor | None = None,
        bits: int = 0,
        group_size: int | None = None,
        block_rows: int = 1,
        activations: Activations | None = None,
        fp8_input: Fp8Input | None = None,
        global_scale: Tensor | None = None,
        global_scale_kind: GlobalScale = "factor",
        table: Tensor | None = None,
        nested_table: Tensor | None = None,
        nested_scales: Tensor | None = None,
        nested_group_size: int = 0,
        nested_offset: float = 0,
        quantize: Quantize | None = None,
    ) -> None:
        given = {"codes": codes, "scales": scales, "zeros": zeros, "offsets": offsets, "bias": bias}
        given |= {"global_scale": global_scale}
        given |= {"nested_table": nested_table, "nested_scales": nested_scales}
        for name, tensor in (("group_index", group_index), ("table", table)):
            given[name] = None if tensor is None else tensor.cpu()  # the host works out the layout
        number = encode("format", format, FORMATS)
        if group_size is None:
            group_size = 0 if format.startswith(_OWN_GROUP) else -1
        tensors = {name: x.detach().contiguous() for name, x in given.items() if x is not None}
        self._owners: Sequence[Tensor | Handle] = list(tensors.values())
        self._struct = _structs.Matrix(
            format=number,
            bits=bits,
            inputs=inputs,
            outputs=outputs,
            group_size=group_size,
            block_rows=block_rows,
            activations=choose_activations(activations, fp8_input),
            global_scale_kind=encode("global_scale_kind", global_scale_kind, GLOBAL_SCALES),
            nested_group_size=nested_group_size,
            nested_offset=nested_offset,
            quantize=encode("quantize", quantize, SCHEMES),
            **{name: describe_tensor(name, tensor) for name, tensor in tensors.items()},
        )
        function("matrix_check")(byref(self._struct))

    @classmethod
    def _of(cls, struct: _structs.Matrix, owners: Sequence[Tensor | Handle]) -> "Matrix":
        matrix = cls.__new__(cls)
        matrix._struct = _structs.Matrix.from_buffer_copy(struct)
        matrix._owners = owners
        return matrix

    def _with(self, **tensors: Tensor) -> "Matrix":
        """The same but for these tensors, which are contiguous."""
        described = {name: describe_tensor(name, x) for name, x in tensors.items()}
        return self._of(self._struct.changed(**described), [*self._owners, *tensors.values()])

    @classmethod
    def plain(cls, weight: Tensor, bias: Tensor | None = None) -> "Matrix":
        """Unquantized weights [N, K]."""
        check_matrix_shape("weight", weight)
        outputs, inputs = weight.shape
        return cls("plain", inputs=inputs, outputs=outputs, codes=weight, bias=bias)

    @classmethod
    def quantize_fp8(cls, weight: Tensor, bias: Tensor | None = None) -> "Matrix":
        """Rounds 16-bit weights [N, K] on a GPU to E4M3, with a scale for every 128 inputs."""
        check_matrix_shape("weight", weight)
        gpu = _gpu.open_gpu(weight.device)
        outputs, inputs = weight.shape
        params = _structs.Fp8Params(
            dtype=encode("weight", weight.dtype, DTYPES), inputs=inputs, outputs=outputs
        )
        quantizer = Handle("fp8", gpu.handle, byref(params))
        source = weight.contiguous()
        codes = gpu.allocator(torch.uint8)((outputs, inputs))
        scales = gpu.allocator(torch.float32)((outputs, -(-inputs // FP8_BLOCK)))
        call = _structs.Fp8QuantizeCall(
            source=source.data_ptr(),
            codes=codes.data_ptr(),
            scales=scales.data_ptr(),
            stream=gpu.current_stream(),
        )
        if not gpu.is_described:
            function("fp8_quantize")(quantizer, byref(call))
        return cls(
            "fp8",
            inputs=inputs,
            outputs=outputs,
            codes=codes,
            scales=scales,
            bias=bias,
            group_size=FP8_BLOCK,
        )

    @property
    def format(self) -> str:
        return str(decode(self._struct.format, FORMATS))

    @property
    def inputs(self) -> int:
        return int(self._struct.inputs)

    @property
    def outputs(self) -> int:
        return int(self._struct.row_count or self._struct.outputs)

    @property
    def has_bias(self) -> bool:
        return bool(self._struct.bias.data)

    @property
    def is_plain(self) -> bool:
        """Whether it would be packed as unquantized weights."""
        return self.format.startswith("plain") and not self._struct.quantize

    def quantized(self, scheme: Quantize, *, group_size: int = 0) -> "Matrix":
        """Plain weights that a module quantizes, on the GPU, as it packs them.

        Args:
            group_size: For "int4", in place of 128.
        """
        number = encode("scheme", scheme, SCHEMES)
        other = self._of(self._struct.changed(quantize=number, group_size=group_size), self._owners)
        function("matrix_check")(byref(other._struct))
        return other

    def rows(self, rows: range | None) -> "Matrix":
        """Those outputs alone, for a shard. Nothing is copied."""
        rows = check_range("rows", rows, self.outputs)
        shard = self._of(self._struct, self._owners)
        shard._struct.first_row += rows.start * max(self._struct.row_step, 1)
        shard._struct.row_count = len(rows)
        return shard

    def with_bias(self, bias: Tensor | None) -> "Matrix":
        """The same weights with another bias, which has a number for each of `outputs`, or none."""
        struct = self._struct
        if bias is None:
            return self._of(struct.changed(bias=_structs.Tensor()), self._owners)
        if bias.shape != (self.outputs,):
            raise ArgumentError(f"bias: expected [{self.outputs}], got {list(bias.shape)}")
        whole = torch.zeros(struct.outputs, dtype=bias.dtype, device="cpu")
        whole[struct.first_row :: max(struct.row_step, 1)][: len(bias)] = bias.detach().cpu()
        return self._with(bias=whole)

    def __repr__(self) -> str:
        return f"Matrix({self.format!r}, inputs={self.inputs}, outputs={self.outputs})"
