"""vLLM's routed experts, from the ids and weights that its router chose."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.utils import set_weight_attrs
from vllm.utils.torch_utils import direct_register_custom_op

from .._block import Block, Expert
from .._library import Activation, ArgumentError, UnsupportedError
from .._matrix import Matrix
from .._moe import MoE, block_bytes
from .._ops import find
from ._method import PackingMethod
from ._stand_ins import Piece, Recorder

_GPT_OSS_LIMIT = 7.0  # fixed in vLLM's kernel
# By vLLM's name, whether it has a limit, and its alpha and beta.
_ACTIVATIONS: dict[tuple[str, bool, float, float], Activation] = {
    ("silu", False, 1, 0): "silu",
    ("silu", True, 1, 0): "clamped_silu",
    ("gelu_tanh", False, 1, 0): "gelu_tanh",
    ("relu2_no_mul", False, 1, 0): "relu_squared",
    ("swigluoai", False, 1, 0): "clamped_swiglu",
    ("swigluoai_uninterleave", True, 1.702, 1): "clamped_swiglu",
}


def _activation(layer: Any) -> Activation | None:
    name, is_clamped = layer.moe_config.activation.value, layer.swiglu_limit is not None
    return _ACTIVATIONS.get((name, is_clamped, layer.swiglu_alpha or 1, layer.swiglu_beta or 0))


def obstacle(layer: Any) -> str | None:
    """Why mircuda cannot run these experts, whatever their weights."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    obstacles = {
        f"mircuda lacks their form of {moe.activation.value}": not _activation(layer),
        "they round their activations": moe.qat_activation_key is not None,
        "they are among the --lora-target-modules": moe.is_lora_enabled,
        "--enable-eplb moves them": parallel.enable_eplb,
        "tokens are dispatched to them across ranks": parallel.use_all2all_kernels,
        "shared experts are among them": layer.expert_map_manager.num_fused_shared_experts,
        "some are substituted": moe.require_partial_expert_execution,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _run_whole(
    description: str,
    input: Tensor,
    packed: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor | None,
) -> Tensor:
    padding = get_moe_padding_mask(len(input)) if len(input) > 1 else None
    mask = None if padding is None else padding[:, None]
    output: Tensor = find(description).run(
        input, packed, residual, None, norm_weight, None, None, mask
    )
    return output


# Only inside an op can compiled code ask for the batch's padding.
direct_register_custom_op(
    "mircuda_moe", _run_whole, fake_impl=lambda _, input, *__: input.new_empty(input.shape)
)


class WholeMoE(MoE):
    """It routes by itself, and chooses no expert for the padding of vLLM's batch."""

    def forward(  # type: ignore[override]
        self, input: Tensor, residual: Tensor | None = None, *, norm_weight: Tensor | None = None
    ) -> Tensor:
        output: Tensor = torch.ops.vllm.mircuda_moe(
            self.description, input, self.packed, residual, norm_weight
        )
        return output


def gate_of(block: Any) -> Any:
    """The router's projection in one of vLLM's MoE blocks."""
    return block.gate if hasattr(block, "gate") else block.router


class _Shard(NamedTuple):
    block: Block
    experts: range
    width: range


def _unsharded(piece: Piece, down: Piece) -> Matrix:
    """The whole gate or up, as MoE cuts out the width itself."""
    first = piece.rows.start - down.columns.start
    rows = range(first, first + down.matrix.inputs)
    if first < 0 or rows.stop > piece.matrix.outputs or len(piece.columns) != piece.matrix.inputs:
        raise UnsupportedError("the model splits its experts unevenly")
    return piece.matrix.rows(rows)


class MircudaMoEMethod(PackingMethod, FusedMoEMethodBase):
    weights = ("w13_weight", "w2_weight")
    router_masks_padding = False
    gate: Any = None  # vLLM's router projection, if a WholeMoE has taken its place
    _maps_ids = False
    _taken: Sequence[Expert] = ()

    def unquantized_method(self) -> Any:
        if self.moe.has_bias:
            raise UnsupportedError("experts with biases that mircuda refuses cannot go to vLLM")
        moe, method = self.moe, UnquantizedFusedMoEMethod(self.moe)
        sizes = (moe.hidden_dim, moe.intermediate_size_per_partition)
        if method.maybe_roundup_sizes(*sizes, moe.in_dtype, moe.moe_parallel_config) != sizes:
            raise UnsupportedError("--moe-backend: this one pads 16-bit experts; choose triton")
        return method

    def create_placeholders(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        width = intermediate_size_per_partition
        shapes = ((1 + self.moe.is_act_and_mul) * width, hidden_size), (hidden_size, width)
        for name, shape in zip(self.weights, shapes, strict=True):
            weight = nn.Parameter(torch.empty(num_experts, *shape, dtype=params_dtype), False)
            set_weight_attrs(weight, attributes)
            layer.register_parameter(name, weight)

    def take_experts(self, experts: Sequence[Expert]) -> None:
        """All of the layer's, in place of what vLLM would load."""
        self._taken = experts

    def check_complete(self, path: str, recorder: Recorder) -> None:
        if not self._taken:
            super().check_complete(path, recorder)

    def is_quantized(self, recorder: Recorder) -> bool:
        return bool(self._taken) or super().is_quantized(recorder)

    def _cut_taken(self, layer: Any) -> tuple[list[Expert], range]:
        experts, self._taken = self._taken, ()
        size, parallel = self.moe.intermediate_size_per_partition, self.moe.moe_parallel_config
        expected = (layer.global_num_experts, self.moe.hidden_dim, size * parallel.tp_size)
        if (found := (len(experts), experts[0].down.outputs, experts[0].down.inputs)) != expected:
            raise ArgumentError(f"{layer.layer_name}: expected {expected} weights, got {found}")
        places = range(len(experts)) if layer.expert_map is None else layer.expert_map.tolist()
        held = sorted((place, index) for index, place in enumerate(places) if place >= 0)
        first = parallel.tp_rank * size
        return [experts[index] for _, index in held], range(first, first + size)

    def _cut_recorded(self, layer: Any, recorder: Recorder) -> tuple[list[Expert], range]:
        if self.moe.has_bias or self.moe.activation.value == "swigluoai":  # which interleaves
            raise UnsupportedError("the model joins its experts' weights in a way of its own")
        ups, downs = map(recorder.pieces, self.placeholders.values())
        count, step = len(layer.w2_weight), 1 + self.moe.is_act_and_mul
        if not ups or not downs or (len(ups), len(downs)) != (step * count, count):
            raise UnsupportedError("the model transposes, pads or interleaves its weights")
        width = downs[0].columns
        if any(x.columns != width for x in downs) or any(len(x.rows) != len(width) for x in ups):
            raise UnsupportedError("the model splits its experts unevenly")
        experts = []
        for index, down in enumerate(downs):
            *gate, up = (_unsharded(x, down) for x in ups[index * step : (index + 1) * step])
            experts.append(Expert(gate[0] if gate else None, up, down.matrix.rows(down.rows)))
        return experts, width

    def read(self, layer: Any, recorder: Recorder) -> _Shard:
        # This rank's experts, and its part of their width.
        experts, width = (
            self._cut_taken(layer) if self._taken else self._cut_recorded(layer, recorder)
        )
        experts = [x.quantized(self.scheme) if self.scheme else x for x in experts]
        total, first = layer.global_num_experts, 0
        if layer.expert_map is not None:
            places = layer.expert_map.tolist()
            first = places.index(0)
            self._maps_ids = places[first : first + len(experts)] != [*range(len(experts))]
        held = range(len(experts)) if self._maps_ids else range(first, first + len(experts))
        activation = _activation(layer)
        assert activation
        block = Block(
            # Only those that this rank holds are read.
            experts=[experts[index - held.start if index in held else 0] for index in range(total)],
            top_k=layer.top_k,
            renormalize=layer.renormalize,
            activation=activation,
            activation_limit=layer.swiglu_limit or _GPT_OSS_LIMIT * ("clamped" in activation),
            weight_on_input=layer.apply_router_weight_on_input,
        )
        block_bytes(block)  # which refuses experts that cannot share a bank
        return _Shard(block, held, width)

    def make(self, weights: _Shard, router: Matrix | None = None, **options: Any) -> MoE:
        options |= {"experts": weights.experts, "width": weights.width}
        if router:
            return WholeMoE(replace(weights.block, router=router), **options)
        return MoE(weights.block, start="ids", **options)

    def repack(self, layer: Any, weights: _Shard) -> None:
        router = Matrix.plain(self.gate.weight, self.gate.bias) if self.gate else None
        layer.mircuda.repack(replace(weights.block, router=router))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        """An id of -1, or of another rank's expert, reads no weights."""
        ids = topk_ids.int()
        if not self.router_masks_padding and (padding := get_moe_padding_mask(len(x))) is not None:
            ids = ids.masked_fill(padding[:, None], -1)
        if self._maps_ids:
            ids = layer.expert_map[ids].int().masked_fill(ids < 0, -1)
        output: Tensor = layer.mircuda.forward(x, ids=ids, weights=topk_weights.float())
        return output
