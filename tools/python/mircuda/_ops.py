"""The custom ops, torch.ops.mircuda.*, through which torch.compile and autograd see a call.

An op names its layer by the tensor `packed`, so that layers of one shape share compiled code. Sizes
are arguments too, because PyTorch's compile caches outlive the process and know only arguments.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native, _structs
from ._gpu import Gpu
from ._library import ArgumentError, Handle, UnsupportedError

Run = Callable[..., Any]

_by_address: weakref.WeakValueDictionary[int, "Packed"] = weakref.WeakValueDictionary()


class Operand(NamedTuple):
    name: str
    dtype: torch.dtype
    width: int  # 0 for one number a token, without a last dimension


class Packed:
    """The GPU memory of packed weights, and the operations that are prepared to run on them."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self.gpu = gpu
        self.memory = gpu.allocator(torch.uint8)(nbytes)
        self.runs: dict[str, Run] = {}
        _by_address[self.memory.data_ptr()] = self

    def bind(
        self,
        prepared: Handle,
        call: _structs.Params,
        max_tokens: int,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        keep: object,
    ) -> Run:
        """A function from the inputs to the outputs. `keep` owns what `call` points to."""
        gpu = self.gpu

        def spell(operands: Sequence[Operand]) -> Any:
            return tuple(
                (name, dtype, gpu.allocator(dtype), width, max(width, 1) * dtype.itemsize)
                for name, dtype, width in operands
            )

        self.runs[prepared.kind] = _native.bind(
            prepared.kind,
            prepared.address,
            bytes(call),
            max_tokens,
            gpu.device,
            gpu.current_stream,
            gpu.allocator(torch.uint8),
            spell(inputs),
            spell(outputs),
            (prepared, self.memory, keep),
        )
        return self.runs[prepared.kind]


def needs_op(tensor: Tensor | None) -> bool:
    """Whether the call has to pass PyTorch's dispatcher, which takes several times as long."""
    return tensor is not None and (
        is_compiling()
        or type(tensor) is not Tensor
        or (tensor.requires_grad and torch.is_grad_enabled())
    )


def _run(kind: str, packed: Tensor, input: Tensor, *more: Tensor | None) -> Any:
    owner = _by_address.get(packed.data_ptr())
    if owner is None or kind not in owner.runs:
        raise ArgumentError(f"packed: expected the tensor of a live module that runs {kind}")
    return owner.runs[kind](input, *more)


def _check_width(name: str, given: int, output: Tensor) -> None:
    if given != output.shape[-1]:
        raise ArgumentError(f"{name}: expected {output.shape[-1]}, got {given}")


@torch.library.custom_op("mircuda::linear", mutates_args=())
def linear(input: Tensor, packed: Tensor, outputs: int, residual: Tensor | None) -> Tensor:
    output: Tensor = _run("linear", packed, input, residual)
    _check_width("outputs", outputs, output)
    return output


@linear.register_fake
def _linear_shape(input: Tensor, packed: Tensor, outputs: int, residual: Tensor | None) -> Tensor:
    return input.new_empty((*input.shape[:-1], outputs))


@torch.library.custom_op("mircuda::moe", mutates_args=())
def moe(
    input: Tensor, packed: Tensor, residual: Tensor | None, router_input: Tensor | None
) -> Tensor:
    output: Tensor = _run("moe", packed, input, residual, router_input)
    return output


@moe.register_fake
def _moe_shape(
    input: Tensor, packed: Tensor, residual: Tensor | None, router_input: Tensor | None
) -> Tensor:
    return input.new_empty(input.shape)


@torch.library.custom_op("mircuda::head", mutates_args=())
def head(input: Tensor, packed: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    ids, logits = _run("head", packed, input)
    _check_width("top_k", top_k, ids)
    return ids, logits


@head.register_fake
def _head_shape(input: Tensor, packed: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    shape = (*input.shape[:-1], top_k)
    return input.new_empty(shape, dtype=torch.int32), input.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("mircuda::embedding", mutates_args=())
def embedding(ids: Tensor, packed: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    output: Tensor = _run("dequantize", packed, ids)
    _check_width("width", width, output)
    return output.to(dtype)


@embedding.register_fake
def _embedding_shape(ids: Tensor, packed: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, width), dtype=dtype)


# An op, so that it raises when a backward pass runs and not when torch.compile traces one.
@torch.library.custom_op("mircuda::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    raise UnsupportedError("backward: mircuda's layers are for inference, and have no gradients")


@_refuse_backward.register_fake
def _gradient_shape(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _remember_inputs(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.inputs = [
        (x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs
    ]


def _backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(x and _refuse_backward(gradients[-1], *x) for x in ctx.inputs)


for _op in (linear, moe, head):
    _op.register_autograd(_backward, setup_context=_remember_inputs)
