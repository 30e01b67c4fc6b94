"""The mixture-of-experts layer."""

from ctypes import byref, pointer
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _gpu, _native, _ops, _structs
from ._block import LAYER_FIELDS, ROUTING_FIELDS, VECTORS, Block, Expert
from ._library import (
    ACTIVATIONS,
    DTYPES,
    FP8_INPUTS,
    SCORINGS,
    ArgumentError,
    Borrowed,
    Fp8Input,
    Handle,
    encode,
    function,
    positive,
)
from ._matrix import Matrix, check_range, describe_tensor
from ._module import PackedModule
from ._ops import MAX_TOKENS, Operand
from ._packing import Part, pack_into

_KINDS = dict.fromkeys(("router", "shared_up", "shared_down"), "weights")
_KINDS |= {"up": "bank", "down": "bank"}


class _Shard:
    """A part of a block, as mircuda_moe_layer_create() takes it."""

    def __init__(self, block: Block, experts: range | None, width: range | None) -> None:
        if not block.experts:
            raise ArgumentError("experts: expected at least one, got none")
        self.block = block
        self.experts = check_range("experts", experts, len(block.experts))
        self.matrices: list[Matrix] = []
        self._routed = (_structs.Expert * len(block.experts))()
        for index in self.experts:
            self._routed[index] = self._expert(block.experts[index])
        self.width = check_range("width", width, self._routed[self.experts.start].down.inputs)
        given = ((name, getattr(block, name)) for name in VECTORS)
        self._vectors = {name: x.float().cpu().contiguous() for name, x in given if x is not None}
        self._common = _structs.Block(
            routing=_structs.Routing(
                experts=len(block.experts),
                scoring=encode("scoring", block.scoring, SCORINGS),
                **{name: getattr(block, name) for name in ROUTING_FIELDS},
            ),
            activation=encode("activation", block.activation, ACTIVATIONS),
            shared=self._expert(block.shared) if block.shared else _structs.Expert(),
            **self._take(router=block.router, shared_gate=block.shared_gate),
            **{name: getattr(block, name) for name in LAYER_FIELDS},
            **{name: describe_tensor(name, x) for name, x in self._vectors.items()},
        )

    def _take(self, **matrices: Matrix | None) -> dict[str, _structs.Matrix]:
        given = {name: x for name, x in matrices.items() if x is not None}
        for name, x in given.items():
            if not isinstance(x, Matrix):
                raise ArgumentError(f"{name}: expected a mircuda.Matrix, got {type(x).__name__}")
        self.matrices += given.values()
        return {name: x._struct for name, x in given.items()}

    def _expert(self, expert: Expert) -> _structs.Expert:
        gate, up, down = expert
        return _structs.Expert(**self._take(gate=gate, up=up, down=down))

    def _create(self, device: Handle | None, **more: Any) -> Handle:
        params = _structs.MoeLayerParams(
            first_expert=self.experts.start,
            expert_count=len(self.experts),
            first_width=self.width.start,
            width_count=len(self.width),
            **more,
        )
        return Handle("moe_layer", device, byref(self._common), self._routed, byref(params))

    def nbytes(self) -> int:
        return int(function("moe_layer_bytes")(self._create(None)))

    def pack(
        self, gpu: _gpu.Gpu, packed: Tensor, options: _structs.MoeParams
    ) -> tuple[Handle, dict[str, Part]]:
        """The layer, and the fields of its call that lead into `packed`."""
        create = partial(self._create, gpu.handle, options=pointer(options))
        layer, call, parts = pack_into(packed, gpu, self.matrices, create), _structs.MoeCall(), {}
        function("moe_layer_get_call")(layer, byref(call))
        for name in (*_KINDS, *VECTORS):
            if address := getattr(call, name):
                handle = Borrowed(_KINDS[name], address, layer) if name in _KINDS else None
                start = (_native.memory_of(address) if handle else address) - packed.data_ptr()
                parts[name] = Part(packed[start:], handle)
        return layer, parts


def block_bytes(block: Block) -> int:
    """The size of the packed block. It needs no GPU."""
    return _Shard(block, None, None).nbytes()


class MoE(PackedModule):
    """A whole block, from the router to the summed output: input [..., H] -> [..., H].

    Args:
        experts: The experts to hold, for a shard.
        width: The part of each expert's intermediate width to hold, for a shard. The outputs of all
            shards add up to the block's.
        residual: Calls pass a tensor to add to the output.
        max_tokens: As in Linear.
    """

    def __init__(
        self,
        block: Block,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: _gpu.Device = "cuda",
        experts: range | None = None,
        width: range | None = None,
        residual: bool = False,
        fp8_input: Fp8Input | None = None,
        max_tokens: int = MAX_TOKENS,
    ) -> None:
        shard = _Shard(block, experts, width)
        params = _structs.MoeParams(
            dtype=encode("dtype", dtype, DTYPES),
            max_tokens=positive("max_tokens", max_tokens),
            residual=residual,
            fp8_input=encode("fp8_input", fp8_input, FP8_INPUTS),
        )
        size, gpu = shard.nbytes(), _gpu.open_gpu(device)
        packed = gpu.allocator(torch.uint8)(size)
        layer, parts = shard.pack(gpu, packed, params)
        function("moe_layer_get_params")(layer, byref(params))
        prepared = Borrowed("moe", function("moe_layer_operation")(layer), layer)
        hidden = block.router.inputs
        inputs = [Operand(x, dtype, hidden) for x in ("input", "residual", "router_input")]
        outputs = [Operand("output", dtype, hidden)]
        call = _structs.MoeCall()
        operation = _ops.register(gpu, prepared, params, call, packed, parts, inputs, outputs)
        super().__init__(operation, packed, dtype)
        self.hidden_size, self.experts, self.top_k = hidden, shard.experts, block.top_k

    def forward(
        self, input: Tensor, residual: Tensor | None = None, router_input: Tensor | None = None
    ) -> Tensor:
        """The router sees `router_input`, if there is one, instead of `input`."""
        output: Tensor = self._call(_ops.moe, input, residual, router_input)
        return output

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, experts={self.experts}, top_k={self.top_k}"
