"""Real models' shapes in transformers, with random weights made on the GPU, for each engine."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mircuda
from accelerate import init_empty_weights
from layers import DTYPE, GROUP, Kernel, Shape, Weights
from measure import GPU, check, check_experts, open_peer, own_copy, random_layer, random_values
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import AutoConfig, AutoModelForCausalLM


@cache
def random_matrix(shape: Shape) -> mircuda.Matrix:
    layer = random_layer(shape)
    codes, zeros = layer.packed()
    return mircuda.Matrix(
        "compressed-tensors",
        bits=4,
        group_size=GROUP,
        inputs=shape.k,
        outputs=shape.n,
        codes=codes,
        zeros=zeros,
        scales=layer.scales,
    )


def linear_shapes(model: Any) -> dict[str, Shape]:
    """The embedding and the output head stay in bf16, as in most quantized checkpoints."""
    return {
        path: Shape(module.in_features, module.out_features)
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not model.lm_head
    }


def block_paths(model: Any) -> list[str]:
    return [path for path, module in model.named_modules() if hasattr(module, "experts")]


def random_block(config: Any) -> mircuda.Block:
    hidden, width = config.hidden_size, config.moe_intermediate_size
    up, down = random_matrix(Shape(hidden, width)), random_matrix(Shape(width, hidden))
    return mircuda.Block(
        router=mircuda.Matrix.plain(random_values(config.num_experts, hidden)),
        experts=[mircuda.Expert(up, up, down)] * config.num_experts,
        top_k=config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
    )


def use_mircuda(model: Any, join: bool) -> None:
    shapes = linear_shapes(model)
    for shape in set(shapes.values()):
        check(shape, mircuda.Linear(random_matrix(shape), max_tokens=1))
    layers: dict[str, mircuda.Matrix | mircuda.Block] = {
        **{path: random_matrix(shape) for path, shape in shapes.items()},
        **{path: random_block(model.config) for path in block_paths(model)},
    }
    mircuda.replace_layers(model, layers, max_tokens=1, join=join)


class PeerLinear(nn.Module):
    def __init__(self, kernel: Kernel, weights: Weights) -> None:
        super().__init__()
        self.kernel, self.weights = kernel, own_copy(weights)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.kernel(inputs.view(1, -1), self.weights).view(*inputs.shape[:-1], -1)


class PeerExperts(nn.Module):
    """Behind transformers' own router, with gate and up joined."""

    def __init__(self, *projections: Callable[..., Tensor], banks: list[Weights]) -> None:
        super().__init__()
        self.gate_up, self.down = (
            partial(kernel, weights=own_copy(bank))
            for kernel, bank in zip(projections, banks, strict=True)
        )

    def forward(self, inputs: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ids = ids[0].int()
        gate, up = self.gate_up(inputs, ids).chunk(2, dim=1)
        return weights @ self.down(silu(gate) * up, ids)


def use_peer_experts(model: Any, peer: Any, pdl: bool) -> None:
    config = model.config
    hidden, width = config.hidden_size, config.moe_intermediate_size
    experts, slots = config.num_experts, config.num_experts_per_tok
    kernels, banks = [], []
    for shape, rows in ((Shape(hidden, 2 * width), 1), (Shape(width, hidden), slots)):
        kernels.append(peer.expert_kernel(shape, experts, slots, pdl))
        banks.append(peer.pack_experts(random_layer(shape), experts))
        check_experts(shape, kernels[-1], banks[-1], experts, slots, rows)
    for path in block_paths(model):
        model.set_submodule(f"{path}.experts", PeerExperts(*kernels, banks=banks))


def use_peer(model: Any, column: str) -> None:
    """Each linear layer is replaced by itself, as transformers' quantization back ends do."""
    name, _, setting = column.partition("-")
    peer: Any = open_peer("linear", name)
    shapes = linear_shapes(model)
    peer.compile(list(set(shapes.values())), [1])
    for shape in set(shapes.values()):
        kernel, weights = peer.kernels(shape, 1)[column], peer.pack(random_layer(shape))
        check(shape, PeerLinear(kernel, weights))
        for path in (path for path in shapes if shapes[path] == shape):
            model.set_submodule(path, PeerLinear(kernel, weights))
    if block_paths(model):
        use_peer_experts(model, peer, pdl=setting == "pdl")


def build_model(settings: dict[str, Any], engine: str) -> Any:
    name, _, setting = engine.partition("-")
    config = AutoConfig.for_model(**settings)
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    if name == "mircuda":
        use_mircuda(model, join=setting != "unjoined")
    elif name != "bf16":
        use_peer(model, engine)
    elif block_paths(model):
        # The first is what generate() switches to for decoding.
        model.set_experts_implementation("grouped_mm" if setting == "grouped" else "batched_mm")
    for module in model.modules():
        for key, empty in list(module.named_parameters(recurse=False)):
            values = random_values(*empty.shape)
            setattr(module, key, nn.Parameter(values.fill_(1) if values.ndim == 1 else values))
    return model.to(GPU).eval()
