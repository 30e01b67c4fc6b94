"""The custom ops, torch.ops.mircuda.*, through which compilers, tracers and autograd see a call.

An op is a pure function of its arguments, since PyTorch's guards, CUDA graphs and caches know
nothing else. All memory comes as tensors, and every setting is in the string `description`.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from . import _native, _structs
from ._gpu import Gpu
from ._library import VERSION, ArgumentError, Borrowed, Handle, UnsupportedError
from ._packing import Part

MAX_TOKENS = 8192
_NO_GRADIENTS = "mircuda's layers are for inference, and have no gradients"


class Operand(NamedTuple):
    name: str
    dtype: torch.dtype
    width: int = 0  # 0 for one number a token, without a last dimension
    shape: tuple[int, ...] | None = None  # of weights, which have no row for each token


class Operation(NamedTuple):
    """Holds no GPU memory. `run` takes the tensors of the op, and is all that the op does."""

    description: str
    run: Callable[..., Any]
    outputs: Sequence[Operand]


# Never dropped, since compiled code may outlive the modules. There are a few for each model.
_operations: dict[str, Operation] = {}


def register(
    gpu: Gpu,
    prepared: Handle | Borrowed,
    params: _structs.Params,
    call: _structs.Params,
    packed: Tensor,
    parts: Mapping[str, Part],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
) -> Operation:
    """The operation that all layers like this one share.

    Args:
        params: What `prepared` was made from.
        parts: The fields of `call` that lead into `packed`, which is the second tensor of a call.
    """
    inputs = [inputs[0], Operand("packed", packed.dtype, shape=tuple(packed.shape)), *inputs[1:]]
    fields, handles = [], []
    for name, (memory, handle) in parts.items():
        fields.append((getattr(type(call), name).offset, memory.data_ptr() - packed.data_ptr()))
        handles.append((handle.address, handle.kind == "bank") if handle else (0, False))
    layouts = [_native.describe(*handle) for handle in handles if handle[0]]
    facts = (VERSION, gpu.device, params.settings(), bytes(call), fields, layouts, inputs, outputs)
    description = f"{prepared.kind}:{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"

    def spell(operands: Sequence[Operand]) -> Any:
        return tuple(
            (*x, gpu.allocator(x.dtype), 0 if x.shape else max(x.width, 1) * x.dtype.itemsize)
            for x in operands
        )

    run = _native.bind(
        prepared.kind,
        prepared.address,
        bytes(call),
        getattr(params, "max_tokens", MAX_TOKENS),
        gpu.device,
        gpu.current_stream,
        gpu.allocator(torch.uint8),
        spell(inputs),
        spell(outputs),
        tuple(zip(fields, handles, strict=True)),
        (prepared, [part.handle for part in parts.values()]),
    )
    return _operations.setdefault(description, Operation(description, run, outputs))


def needs_op(tensors: Sequence[Tensor | None]) -> bool:
    """Whether anything watches the call. The dispatcher takes several times as long as the rest."""
    if (
        is_compiling()
        or has_torch_function(tensors)
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return True
    for x in tensors:
        if x is not None and (type(x) is not Tensor or (x.requires_grad and is_grad_enabled())):
            return True
    return False


def _find(description: str) -> Operation:
    # PyTorch would drop the tangents, and hides from an op whether its inputs have any.
    if forward_ad._current_level >= 0:
        raise UnsupportedError(f"forward-mode AD: {_NO_GRADIENTS}")
    if description not in _operations:
        raise ArgumentError(f"description: expected a module's, got {description!r}")
    return _operations[description]


def _run(description: str, *tensors: Tensor | None) -> Any:
    return _find(description).run(*tensors)


def _predict(description: str, input: Tensor, *_: Tensor | None) -> Any:
    batch = input.shape[:-1] if input.is_floating_point() else input.shape
    outputs = [
        input.new_empty((*batch, x.width), dtype=x.dtype) for x in _find(description).outputs
    ]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


# An op, so that it raises when a backward pass runs and not when torch.compile traces one.
@torch.library.custom_op("mircuda::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    raise UnsupportedError(f"backward: {_NO_GRADIENTS}")


@_refuse_backward.register_fake
def _gradient_shape(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _remember_inputs(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.inputs = [
        (x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs
    ]


def _backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(x and _refuse_backward(gradients[-1], *x) for x in ctx.inputs)


def _define(name: str, more: str, results: str = "Tensor") -> Any:
    schema = f"(str description, Tensor input, Tensor packed{more}) -> {results}"
    op = torch.library.custom_op(f"mircuda::{name}", _run, mutates_args=(), schema=schema)
    op.register_fake(_predict)
    op.register_autograd(_backward, setup_context=_remember_inputs)
    return op


linear = _define("linear", ", Tensor? residual")
moe = _define("moe", ", Tensor? residual, Tensor? router_input")
head = _define("head", ", Tensor weight", "(Tensor, Tensor)")
embedding = _define("embedding", "")
