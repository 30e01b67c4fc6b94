"""The blocks of `mircuda bench model`, for one token, with a peer's products and no attention."""

import sys
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from geometries import MODELS
from glue import Glue
from layers import Shape, Weights
from measure import (
    GPU,
    check,
    check_experts,
    open_peer,
    own_copy,
    random_layer,
    random_values,
    replay_us,
)
from torch import Tensor

BYTES_OF_A_KIND = 2 << 30  # beyond this, blocks take turns with the weights, as mircuda's do


@dataclass(frozen=True)
class StepTiming:
    setting: str
    with_glue: bool
    chains: bool  # any of its kernels
    layers_us: float


class Projection:
    """A layer of every block, dense or a bank of experts, in each of the peer's settings."""

    def __init__(self, weights: Weights, kernels: dict[str, Any], blocks: int) -> None:
        count = BYTES_OF_A_KIND // sum(tensor.nbytes for tensor in weights.values())
        self.copies = [own_copy(weights) for _ in range(min(max(count, 2), blocks))]
        self.kernels = kernels

    def __call__(self, setting: str, block: int, *inputs: Tensor) -> Tensor:
        return self.kernels[setting](*inputs, self.copies[block % len(self.copies)])


class PeerModel:
    def __init__(self, config: dict[str, Any], peer: Any) -> None:
        self.peer, self.blocks = peer, config["num_hidden_layers"]
        self.experts, self.slots = (
            config.get(x, 0) for x in ("num_experts", "num_experts_per_tok")
        )
        hidden, width = config["hidden_size"], config["num_attention_heads"] * config["head_dim"]
        kv_width = config["num_key_value_heads"] * config["head_dim"]
        inner = config["moe_intermediate_size" if self.experts else "intermediate_size"]
        attention = [Shape(hidden, width + 2 * kv_width), Shape(width, hidden)]
        feed_forward = [Shape(hidden, 2 * inner), Shape(inner, hidden)]

        peer.compile(attention if self.experts else attention + feed_forward, [1])
        self.qkv, self.out = map(self.dense, attention)
        self.query_width, self.settings = width, list(self.qkv.kernels)
        if self.experts:
            peer.compile_experts(feed_forward, self.experts, self.slots)
            self.gate_up, self.down = map(self.bank, feed_forward, (1, self.slots))
            self.routers = random_values(self.blocks, self.experts, hidden)
        else:
            self.gate_up, self.down = map(self.dense, feed_forward)
        self.norm_weights = random_values(self.blocks, 2, hidden) * 50
        self.embedding = random_values(1, hidden) * 50
        self.one = torch.ones(1, device=GPU)

    def dense(self, shape: Shape) -> Projection:
        weights, kernels = self.peer.pack(random_layer(shape)), self.peer.kernels(shape, 1)
        for kernel in kernels.values():
            check(shape, partial(kernel, weights=weights))
        return Projection(weights, kernels, self.blocks)

    def bank(self, shape: Shape, rows: int) -> Projection:
        weights = self.peer.pack_experts(random_layer(shape), self.experts)
        kernels = {
            setting: self.peer.expert_kernel(shape, self.experts, self.slots, is_chained(setting))
            for setting in self.settings
        }
        for kernel in kernels.values():
            check_experts(shape, kernel, weights, self.experts, self.slots, rows)
        return Projection(weights, kernels, self.blocks)

    def around_attention(self, setting: str, block: int, inputs: Tensor) -> Tensor:
        """o reads the query, so attention costs nothing."""
        return self.out(setting, block, self.qkv(setting, block, inputs)[:, : self.query_width])

    def step(self, setting: str, glue: Glue) -> Tensor:
        """The last block's sum is left to the final norm, which is not part of the step."""
        residual, update, weights = self.embedding, self.embedding, self.one
        for block in range(self.blocks):
            first_norm, second_norm = self.norm_weights[block]
            residual, inputs = glue.add_and_normalize(residual, update, weights, first_norm)
            update = self.around_attention(setting, block, inputs)
            residual, inputs = glue.add_and_normalize(residual, update, self.one, second_norm)
            routing = []
            if self.experts:
                ids, weights = glue.route(inputs, self.routers[block])
                routing = [ids]
            inner = glue.activate(self.gate_up(setting, block, inputs, *routing))
            update = self.down(setting, block, inner, *routing)
        return update

    def products(self, setting: str) -> Tensor:
        """A dense step without norms, activations and residuals."""
        inputs = self.embedding
        for block in range(self.blocks):
            inputs = self.around_attention(setting, block, inputs)
            gate = self.gate_up(setting, block, inputs).view(2, -1)[:1]
            inputs = self.down(setting, block, gate)
        return inputs


def is_chained(setting: str) -> bool:
    return setting.endswith("-pdl")


def time_steps(model_name: str, peer_name: str) -> list[StepTiming]:
    """In every setting of the peer, with and without chaining of the glue."""
    torch.manual_seed(0)
    config = MODELS[model_name]
    model = PeerModel(config, open_peer("linear", peer_name))
    glues = {chained: Glue(config, chained) for chained in (False, True)}
    for glue in glues.values():
        glue.check()
    timings = []
    glue_choices = [False, True] if model.experts else [False, True, None]
    for setting, chained_glue in product(model.settings, glue_choices):
        if chained_glue is None:
            step = partial(model.products, setting)
        else:
            step = partial(model.step, setting, glues[chained_glue])
        if not step().isfinite().all():
            raise ValueError(f"{setting}: expected a finite output")
        timing = StepTiming(
            setting + (", chained glue" if chained_glue else ""),
            with_glue=chained_glue is not None,
            chains=is_chained(setting) or bool(chained_glue),
            layers_us=replay_us(step),
        )
        print(f"{model_name}: {timing}", file=sys.stderr)
        timings.append(timing)
    return timings
