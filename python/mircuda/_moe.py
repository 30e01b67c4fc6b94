"""The mixture-of-experts layer."""

from ctypes import byref, c_float, pointer
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _gpu, _native, _ops, _structs
from ._block import LAYER_FIELDS, ROUTING_FIELDS, VECTORS, Block, Expert
from ._library import (
    ACTIVATIONS,
    DTYPES,
    MOE_STARTS,
    SCORINGS,
    Activations,
    ArgumentError,
    Borrowed,
    Fp8Input,
    Handle,
    MoeStart,
    choose_activations,
    decode,
    encode,
    function,
)
from ._matrix import Matrix, check_range, describe_tensor
from ._module import PackedModule, fusion_fields
from ._ops import MAX_TOKENS, Operand
from ._packing import Part, pack_into

_KINDS = dict.fromkeys(("router", "shared_up", "shared_down"), "weights")
_KINDS |= {"up": "bank", "down": "bank"}


def _take(taken: list[Matrix], **matrices: Matrix | None) -> dict[str, _structs.Matrix]:
    """The structs of those that are given. They borrow from the matrices, which join `taken`."""
    given = {name: x for name, x in matrices.items() if x is not None}
    for name, x in given.items():
        if not isinstance(x, Matrix):
            raise ArgumentError(f"{name}: expected a mircuda.Matrix, got {type(x).__name__}")
    taken += given.values()
    return {name: x._struct for name, x in given.items()}


def _take_expert(taken: list[Matrix], expert: Expert) -> _structs.Expert:
    gate, up, down = expert
    return _structs.Expert(**_take(taken, gate=gate, up=up, down=down))


def _params_of(layer: Handle) -> _structs.MoeParams:
    """They borrow from the layer."""
    params = _structs.MoeParams()
    function("moe_layer_get_params")(layer, byref(params))
    return params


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
            self._routed[index] = _take_expert(self.matrices, block.experts[index])
        self.width = check_range("width", width, self._routed[self.experts.start].down.inputs)
        given = ((name, getattr(block, name)) for name in VECTORS)
        self._vectors = {name: x.float().cpu().contiguous() for name, x in given if x is not None}
        if block.token_experts is not None:
            self._vectors["token_experts"] = block.token_experts.cpu().contiguous()
        self._common = _structs.Block(
            routing=_structs.Routing(
                experts=len(block.experts),
                scoring=encode("scoring", block.scoring, SCORINGS),
                **{name: getattr(block, name) for name in ROUTING_FIELDS},
            ),
            activation=encode("activation", block.activation, ACTIVATIONS),
            shared=_take_expert(self.matrices, block.shared) if block.shared else _structs.Expert(),
            **_take(self.matrices, router=block.router, shared_gate=block.shared_gate),
            **{name: getattr(block, name) for name in LAYER_FIELDS},
            **{name: describe_tensor(name, x) for name, x in self._vectors.items()},
        )

    def _create(self, device: Handle | None, **more: Any) -> Handle:
        params = _structs.MoeLayerParams(
            first_expert=self.experts.start,
            expert_count=len(self.experts),
            first_width=self.width.start,
            width_count=len(self.width),
            **more,
        )
        return Handle("moe_layer", device, byref(self._common), self._routed, byref(params))

    def plan(self, options: _structs.MoeParams) -> Handle:
        """A layer that has only its size and layouts. It needs no GPU."""
        return self._create(None, options=pointer(options))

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
    options = _structs.MoeParams(start=MOE_STARTS["input" if block.router else "ids"])
    return int(function("moe_layer_bytes")(_Shard(block, None, None).plan(options)))


class _Packed:
    """What a module shares with its fused forms."""

    def __init__(self, shard: _Shard, device: _gpu.Device, options: _structs.MoeParams) -> None:
        size = function("moe_layer_bytes")(shard.plan(options))
        self.gpu = _gpu.open_gpu(device)
        self.memory = self.gpu.allocator(torch.uint8)(size)
        self.layer, self.parts = shard.pack(self.gpu, self.memory, options)
        self.experts, self.width, self.options = shard.experts, shard.width, options
        self.block_epsilon = shard.block.norm_epsilon

    def repack(self, block: Block) -> None:
        shard = _Shard(block, self.experts, self.width)
        planned = shard.plan(self.options)
        old, new = _params_of(self.layer), _params_of(planned)
        for name in _KINDS:
            layouts = getattr(old, name), getattr(new, name)
            if any(layouts) and not (all(layouts) and function("layout_equal")(*layouts)):
                raise ArgumentError(f"{name}: expected the shapes and formats that the layer has")
        if old.settings() != new.settings():
            raise ArgumentError("block: expected the settings that the layer has")
        self.gpu.wait()
        shard.pack(self.gpu, self.memory, self.options)

    def repack_expert(self, index: int, expert: Expert) -> None:
        if index not in self.experts:
            raise ArgumentError(f"index: expected one in {self.experts}, got {index}")
        matrices: list[Matrix] = []
        described = _take_expert(matrices, expert)

        def fill(stream: int, **_: int) -> None:
            function("moe_layer_fill")(self.layer, index, byref(described), stream)

        self.gpu.wait()
        pack_into(self.memory, self.gpu, matrices, fill)


class MoE(PackedModule):
    """A whole block, from the router to the summed output: input [..., H] -> [..., H].

    Args:
        experts: The experts to hold, for a shard.
        width: The part of each expert's intermediate width to hold, for a shard. The outputs of all
            shards add up to the block's.
        start: With "scores" or "ids", calls bring the routing that far.
        residual, norm_epsilon, norm_adds_one, batch_invariant, max_tokens: As in Linear.
    """

    def __init__(
        self,
        block: Block,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: _gpu.Device = "cuda",
        experts: range | None = None,
        width: range | None = None,
        start: MoeStart = "input",
        residual: bool = False,
        norm_epsilon: float | None = None,
        norm_adds_one: bool = False,
        batch_invariant: bool = False,
        activations: Activations | None = None,
        fp8_input: Fp8Input | None = None,
        max_tokens: int = MAX_TOKENS,
    ) -> None:
        shard = _Shard(block, experts, width)
        options = _structs.MoeParams(
            start=encode("start", start, MOE_STARTS),
            dtype=encode("dtype", dtype, DTYPES),
            batch_invariant=batch_invariant,
            activations=choose_activations(activations, fp8_input),
            **fusion_fields(residual, norm_epsilon, norm_adds_one, max_tokens),
        )
        packed = _Packed(shard, device, options)
        prepared = Borrowed("moe", function("moe_layer_operation")(packed.layer), packed.layer)
        self._bind(prepared, _params_of(packed.layer), packed)

    def _bind(
        self, prepared: Handle | Borrowed, params: _structs.MoeParams, packed: _Packed
    ) -> None:
        if params.router_norm and params.norm_epsilon != c_float(packed.block_epsilon).value:
            raise ArgumentError(
                f"norm_epsilon: expected that of the router's norm, {packed.block_epsilon}"
            )
        dtype, routing = decode(params.dtype, DTYPES), params.routing.contents
        hidden = function("layout_inputs")(params.up)
        inputs = [
            *(Operand(name, dtype, hidden) for name in ("input", "residual", "router_input")),
            Operand("norm_weight", dtype, shape=(hidden,)),
            Operand("scores", torch.float32, routing.experts),
            Operand("shared_gate_scores", torch.float32, 1),
            Operand("padding", torch.bool, 1),
        ]
        if params.start == MOE_STARTS["ids"]:  # from any other, the library would write them
            inputs.append(Operand("ids", torch.int32, routing.top_k))
            inputs.append(Operand("weights", torch.float32, routing.top_k))
        call, outputs = _structs.MoeCall(), [Operand("out", dtype, hidden)]
        description = _ops.register(
            packed.gpu, prepared, params, call, packed.memory, packed.parts, inputs, outputs
        )
        super().__init__(description, packed.memory, dtype)
        self.hidden_size, self.experts, self.top_k = hidden, packed.experts, routing.top_k
        self._packed, self._max_tokens = packed, params.max_tokens

    def fused(
        self,
        *,
        residual: bool = False,
        norm_epsilon: float | None = None,
        norm_adds_one: bool = False,
        max_tokens: int | None = None,
    ) -> "MoE":
        """A layer with these options instead, which shares this one's packed weights."""
        most = self._max_tokens if max_tokens is None else max_tokens
        fields = fusion_fields(residual, norm_epsilon, norm_adds_one, most)
        params = _params_of(self._packed.layer).changed(**fields)
        if params.router_norm and not params.rms_norm:
            params.norm_epsilon = self._packed.block_epsilon
        fused = type(self).__new__(type(self))
        fused._bind(Handle("moe", self._packed.gpu.handle, byref(params)), params, self._packed)
        return fused

    def repack(self, block: Block) -> None:
        """Replaces the values in place, by a block of the same shapes, formats and settings."""
        self._packed.repack(block)

    def repack_expert(self, index: int, expert: Expert) -> None:
        """The same for one routed expert, by its index in the whole block."""
        self._packed.repack_expert(index, expert)

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        router_input: Tensor | None = None,
        *,
        norm_weight: Tensor | None = None,
        scores: Tensor | None = None,
        shared_gate_scores: Tensor | None = None,
        padding: Tensor | None = None,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The router sees `router_input`, if there is one, instead of `input`.

        Args:
            scores: float32 [..., experts], the router's output, when starting from scores.
            ids, weights: int32 and float32 [..., top_k], when starting from ids.
            shared_gate_scores: float32 [..., 1], with either if the block has a shared gate.
            padding: bool [..., 1], unless starting from ids: the tokens that choose no expert.
        """
        routing = (scores, shared_gate_scores, padding, ids, weights)
        output: Tensor = self._call(
            _ops.moe, input, residual, router_input, norm_weight, *routing, out=out
        )
        return output

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, experts={self.experts}, top_k={self.top_k}"
