"""vLLM's routed experts, from the ids and weights that its router chose."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.utils import set_weight_attrs

from .._block import Block, Expert
from .._library import Activation, UnsupportedError
from .._matrix import Matrix
from .._moe import MoE, block_bytes
from ._method import PackingMethod
from ._stand_ins import Piece, Recorder

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu_tanh": "gelu_tanh",
    "relu2_no_mul": "relu_squared",
}


def obstacle(layer: Any) -> str | None:
    """Why mircuda cannot run these experts, whatever their weights."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    swiglu = (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
    obstacles = {
        f"their activation is {moe.activation.value}": moe.activation.value not in _ACTIVATIONS,
        "their activation is clamped or shifted": any(x is not None for x in swiglu),
        "they round their activations": moe.qat_activation_key is not None,
        "they have biases": moe.has_bias,
        "they are among the --lora-target-modules": moe.is_lora_enabled,
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
        "--enable-eplb moves them": parallel.enable_eplb,
        "tokens are dispatched to them across ranks": parallel.use_all2all_kernels,
        "shared experts are among them": layer.expert_map_manager.num_fused_shared_experts,
        "some are substituted": moe.require_partial_expert_execution,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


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
    _maps_ids = False

    def unquantized_method(self) -> Any:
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

    def _read(self, layer: Any, recorder: Recorder) -> tuple[list[Expert], range]:
        """This rank's experts, and its part of their width."""
        ups, downs = map(recorder.pieces, self.placeholders(layer))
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

    def plan(self, layer: Any, recorder: Recorder) -> Callable[..., MoE]:
        experts, width = self._read(layer, recorder)
        total, first = layer.global_num_experts, 0
        if layer.expert_map is not None:
            places = layer.expert_map.tolist()
            first = places.index(0)
            self._maps_ids = places[first : first + len(experts)] != [*range(len(experts))]
        held = range(len(experts)) if self._maps_ids else range(first, first + len(experts))
        block = partial(
            Block,
            # Only those that this rank holds are read.
            experts=[experts[index - held.start if index in held else 0] for index in range(total)],
            top_k=layer.top_k,
            renormalize=layer.renormalize,
            activation=_ACTIVATIONS[self.moe.activation.value],
            weight_on_input=layer.apply_router_weight_on_input,
        )
        block_bytes(block())  # which refuses experts that cannot share a bank

        def pack(router: Matrix | None = None, **options: Any) -> MoE:
            options["start"] = "input" if router else "ids"
            return MoE(block(router=router), experts=held, width=width, **options)

        return pack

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
