"""The custom ops, torch.ops.mircuda.*, through which compilers, tracers and autograd see a call.

An op is a pure function of its arguments, since PyTorch's guards, CUDA graphs and caches know
nothing else. All memory comes as tensors, and every setting is in the string `description`.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function
from torch.utils._pytree import tree_map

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
    shape: tuple[int, ...] | None = None  # of weights, which have no row for each token; () for any


class Operation(NamedTuple):
    """Holds no GPU memory. `run` takes the tensors of the op, and is all that the op does."""

    run: Callable[..., Any]
    inputs: Sequence[Operand] = ()
    outputs: Sequence[Operand] = ()


# Never dropped, since compiled code may outlive the modules. There are a few for each model.
_operations: dict[str, Operation] = {}


def describe(kind: str, gpu: Gpu, params: _structs.Params, *more: object) -> str:
    facts = (VERSION, gpu.device, params.settings(), *more)
    return f"{kind}:{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"


def share(description: str, make: Callable[[], Operation]) -> None:
    if description not in _operations:
        _operations.setdefault(description, make())


def register(
    gpu: Gpu,
    prepared: Handle | Borrowed,
    params: _structs.Params,
    call: _structs.Params,
    packed: Tensor,
    parts: Mapping[str, Part],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
) -> str:
    """The description of the operation that all layers like this one share.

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
    description = describe(
        prepared.kind, gpu, params, bytes(call), fields, layouts, inputs, outputs
    )

    def spell(operands: Sequence[Operand]) -> Any:
        return tuple(
            (*x, gpu.allocator(x.dtype), max(x.width, 1) * x.dtype.itemsize * (x.shape is None))
            for x in operands
        )

    def bind() -> Operation:
        if gpu.is_described:
            return Operation(partial(_zeros, description), inputs, outputs)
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
        return Operation(run, inputs, outputs)

    share(description, bind)
    return description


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


def check_out(out: Tensor, like: Tensor) -> None:
    for name in ("device", "dtype", "shape"):
        if (got := getattr(out, name)) != (expected := getattr(like, name)):
            raise ArgumentError(f"out: expected the {name} {expected}, got {got}")
    if not out.is_contiguous():
        raise ArgumentError("out: expected a contiguous tensor")


def copy_out(out: Tensor | None, result: Tensor) -> Tensor:
    """The ops have no `out`, so that they stay pure."""
    if out is None:
        return result
    check_out(out, result)
    return out.copy_(result)


def find(description: str) -> Operation:
    # PyTorch would drop the tangents, and hides from an op whether its inputs have any.
    if forward_ad._current_level >= 0:
        raise UnsupportedError(f"forward-mode AD: {_NO_GRADIENTS}")
    if description not in _operations:
        raise ArgumentError(f"description: expected a module's, got {description!r}")
    return _operations[description]


def _run(description: str, *tensors: Tensor | None) -> Any:
    return find(description).run(*tensors)


def _predict(description: str, input: Tensor, *_: Tensor | None) -> Any:
    batch = input.shape[:-1] if input.is_floating_point() else input.shape
    outputs = [input.new_empty((*batch, x.width), dtype=x.dtype) for x in find(description).outputs]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _zeros(description: str, *tensors: Tensor | None) -> Any:
    return tree_map(Tensor.zero_, _predict(description, *tensors))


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


def _optional(names: str) -> str:
    return "".join(f", Tensor? {name}=None" for name in names.split())


linear = _define("linear", _optional("residual norm_weight prefetch"))
moe = _define(
    "moe",
    _optional("residual router_input norm_weight scores shared_gate_scores padding ids weights"),
)
head = _define("head", ", Tensor weight", "(Tensor, Tensor)")
embedding = _define("embedding", "")

attention = torch.library.custom_op(
    "mircuda::attention",
    _run,
    mutates_args=("key_cache", "value_cache"),
    schema="(str description, Tensor query, Tensor key, Tensor value, Tensor(a!) key_cache, "
    "Tensor(b!) value_cache, Tensor lengths"
    + _optional("page_table token_starts angles angle_ids query_norm_weight key_norm_weight sinks")
    + ") -> Tensor",
)
attention.register_fake(lambda description, query, *_: query.new_empty(query.shape))
