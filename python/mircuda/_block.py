"""A mixture-of-experts block as a checkpoint stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from ._library import Activation, Quantize, Scoring
from ._matrix import Matrix


class Expert(NamedTuple):
    """down(activation(gate(x)) * up(x)). With "relu_squared" there is no gate."""

    gate: Matrix | None
    up: Matrix
    down: Matrix

    def quantized(self, scheme: Quantize) -> "Expert":
        """As Matrix.quantized(), for those of its matrices that are plain."""

        def change(matrix: Matrix) -> Matrix:
            return matrix.quantized(scheme) if matrix.is_plain else matrix

        return Expert(self.gate and change(self.gate), change(self.up), change(self.down))


@dataclass(frozen=True, kw_only=True)
class Block:
    """The fields mean what they do in mircuda/router.h and mircuda/moe.h."""

    router: Matrix | None = None  # a layer that starts from scores or ids needs none
    experts: Sequence[Expert]
    top_k: int
    renormalize: bool
    scoring: Scoring = "softmax"
    groups: int = 0
    top_groups: int = 0
    groups_by_best_two: bool = False
    score_scale: float = 1
    weight_scale: float = 1
    choice_bias: Tensor | None = None
    expert_scale: Tensor | None = None
    router_norm_weight: Tensor | None = None
    norm_epsilon: float = 0
    activation: Activation = "silu"
    activation_limit: float = 0
    weight_on_input: bool = False
    shared: Expert | None = None
    shared_gate: Matrix | None = None
    token_experts: Tensor | None = None  # with these, a layer must start from ids

    def quantized(self, scheme: Quantize) -> "Block":
        """As Expert.quantized(), for all experts. The router stays as it is."""
        shared = self.shared.quantized(scheme) if self.shared else None
        return replace(self, experts=[x.quantized(scheme) for x in self.experts], shared=shared)


# The settings that have the same name and type in the C structs.
ROUTING_FIELDS = (
    *("top_k", "renormalize", "groups", "top_groups", "groups_by_best_two"),
    *("score_scale", "weight_scale"),
)
LAYER_FIELDS = ("norm_epsilon", "activation_limit", "weight_on_input")
VECTORS = ("choice_bias", "expert_scale", "router_norm_weight")
TENSORS = (*VECTORS, "token_experts")
