"""The mixture-of-experts layer."""

from collections.abc import Sequence
from ctypes import byref, pointer

import torch
from torch import Tensor

from . import _gpu, _ops, _structs
from ._block import LAYER_FIELDS, ROUTING_FIELDS, VECTORS, Block, Expert
from ._library import (
    ACTIVATIONS,
    DTYPES,
    FP8_INPUTS,
    SCORINGS,
    ArgumentError,
    Fp8Input,
    Handle,
    encode,
    positive,
)
from ._matrix import check_range
from ._module import PackedModule
from ._ops import MAX_TOKENS, Operand
from ._packing import Layout, Part, Source

_BANKS = ("up", "down")
_ALIGNMENT = 256


def _expert_layouts(experts: Sequence[Expert], width: range | None) -> tuple[Layout, Layout]:
    width = width if width is None else check_range("width", width, experts[0].down.inputs)
    ups = [[x.rows(width) for x in (gate, up) if x] for gate, up, _ in experts]
    return (
        Layout(*(Source(matrices, gated=len(matrices) == 2) for matrices in ups)),
        Layout(*(Source([expert.down], columns=width) for expert in experts)),
    )


def block_layouts(
    block: Block, experts: range | None = None, width: range | None = None
) -> dict[str, Layout]:
    """By the names that the parts have in the C structs."""
    if not block.experts:
        raise ArgumentError("experts: expected at least one, got none")
    routed = [block.experts[i] for i in check_range("experts", experts, len(block.experts))]
    layouts = {"router": Layout(Source([x for x in (block.router, block.shared_gate) if x]))}
    layouts["up"], layouts["down"] = _expert_layouts(routed, width)
    if block.shared:
        layouts["shared_up"], layouts["shared_down"] = _expert_layouts([block.shared], None)
    return layouts


def _vector_bytes(block: Block, dtype: torch.dtype) -> dict[str, Tensor]:
    vectors = {}
    for name in VECTORS:
        vector = getattr(block, name)
        if vector is None:
            continue
        is_norm = name == "router_norm_weight"
        length = block.router.inputs if is_norm else len(block.experts)
        if vector.shape != (length,):
            raise ArgumentError(f"{name}: expected the shape [{length}], got {list(vector.shape)}")
        vector = vector.detach().to(dtype if is_norm else torch.float32)
        vectors[name] = vector.contiguous().view(torch.uint8)
    return vectors


def _routing(block: Block) -> _structs.Routing:
    return _structs.Routing(
        experts=len(block.experts),
        scoring=encode("scoring", block.scoring, SCORINGS),
        choice_bias_dtype=0 if block.choice_bias is None else DTYPES[torch.float32],
        expert_scale_dtype=0 if block.expert_scale is None else DTYPES[torch.float32],
        **{name: getattr(block, name) for name in ROUTING_FIELDS},
    )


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
        layouts = block_layouts(block, experts, width)
        experts = experts or range(len(block.experts))
        gpu = _gpu.open_gpu(device)
        params = _structs.MoeParams(
            routing=pointer(_routing(block)),
            dtype=encode("dtype", dtype, DTYPES),
            bank_experts=len(experts),
            max_tokens=positive("max_tokens", max_tokens),
            activation=encode("activation", block.activation, ACTIVATIONS),
            router_norm=block.router_norm_weight is not None,
            shared_gate=block.shared_gate is not None,
            residual=residual,
            fp8_input=encode("fp8_input", fp8_input, FP8_INPUTS),
            **{name: getattr(block, name) for name in LAYER_FIELDS},
            **{name: layout.handle.address for name, layout in layouts.items()},
        )
        prepared = Handle("moe", gpu.handle, byref(params))
        vectors = _vector_bytes(block, dtype)
        sizes = {name: x.nbytes + -x.nbytes % _ALIGNMENT for name, x in (vectors | layouts).items()}
        packed = gpu.allocator(torch.uint8)(sum(sizes.values()))
        memory = dict(zip(sizes, packed.split([*sizes.values()]), strict=True))
        # The vectors go first, as packing waits for the stream.
        parts = {name: Part(memory[name][: len(x)].copy_(x)) for name, x in vectors.items()}
        for name, layout in layouts.items():
            if name in _BANKS:
                parts[name] = layout.pack_bank(gpu, memory[name], experts.start)
            else:
                parts[name] = layout.pack(gpu, memory[name])
        hidden = block.router.inputs
        inputs = [Operand(x, dtype, hidden) for x in ("input", "residual", "router_input")]
        outputs = [Operand("output", dtype, hidden)]
        call = _structs.MoeCall()
        operation = _ops.register(gpu, prepared, params, call, packed, parts, inputs, outputs)
        super().__init__(operation, packed, dtype)
        self.hidden_size, self.experts, self.top_k = hidden, experts, block.top_k

    def forward(
        self, input: Tensor, residual: Tensor | None = None, router_input: Tensor | None = None
    ) -> Tensor:
        """The router sees `router_input`, if there is one, instead of `input`."""
        output: Tensor = self._call(_ops.moe, input, residual, router_input)
        return output

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, experts={self.experts}, top_k={self.top_k}"
