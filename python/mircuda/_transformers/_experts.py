"""Describes transformers' modules of routed experts as blocks that start from ids."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._block import Block, Expert
from .._library import Activation, ArgumentError, UnsupportedError

_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk")


def _clamped_swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


def _clamped_silu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


_GATED: dict[Activation, Callable[[Tensor, Tensor, float], Tensor]] = {
    "silu": lambda gate, up, _: functional.silu(gate) * up,
    "gelu_tanh": lambda gate, up, _: functional.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": _clamped_swiglu,
    "clamped_silu": _clamped_silu,
}


def find_stacks(block: nn.Module, path: str) -> dict[str, Any]:
    """The modules that follow transformers' interface for experts."""
    return {
        name: module
        for name, module in block.named_modules(prefix=path)
        if hasattr(module, "_apply_gate") and "down_proj" in module._parameters
    }


def is_interleaved(stack: nn.Module) -> bool:
    return not getattr(stack, "is_concatenated", True)


def _activation(path: str, stack: Any) -> tuple[Activation, float]:
    """Goes by what the module computes, as neither its names nor the config's tell all."""
    sizes = torch.logspace(-2, 5, 57, dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat((sizes, -sizes))] * 2).T[:, None]

    def agree(one: Tensor, other: Tensor) -> bool:
        return bool(torch.allclose(one, other, rtol=1e-6, atol=1e-6))

    if not getattr(stack, "has_gate", True):
        if agree(stack.act_fn(up), up.relu().square()):
            return "relu_squared", 0
    else:
        given = torch.stack((gate, up), -1 if is_interleaved(stack) else -2).flatten(-2)
        computed = stack._apply_gate(given)
        limits = [x for name, x in vars(stack).items() if "limit" in name and x]
        for name, formula in _GATED.items():
            for limit in limits if name.startswith("clamped") else [0]:
                if agree(computed, formula(gate, up, limit)):
                    return name, limit
    settings = {k: x for k, x in vars(stack).items() if "limit" in k or "alpha" in k}
    settings |= {name: type(x).__name__ for name, x in stack.named_children()}
    raise UnsupportedError(f"{path}: mircuda has no kernel for its activation, with {settings}")


def _top_k(path: str, block: nn.Module, config: Any) -> int:
    for owner in (*block.modules(), config):
        for name in _TOP_K:
            if isinstance(count := getattr(owner, name, None), int):
                return count
    raise UnsupportedError(f"{path}: found no number of experts per token, such as {_TOP_K[1]}")


def _check_fit(path: str, stack: Any, experts: Sequence[Expert]) -> None:
    _, hidden, width = stack.down_proj.shape
    if getattr(stack, "is_transposed", False):
        hidden, width = width, hidden
    for gate, up, down in experts:
        if (gate is not None) != getattr(stack, "has_gate", True):
            raise ArgumentError(f"{path}: the model and the checkpoint differ in having a gate")
        for matrix, expected in (
            (gate, [width, hidden]),
            (up, [width, hidden]),
            (down, [hidden, width]),
        ):
            if matrix is None:
                continue
            name = matrix._struct.codes.name.decode()
            if [matrix.outputs, matrix.inputs] != expected:
                raise ArgumentError(
                    f"{name}: expected [outputs, inputs] of {expected}, got {matrix}"
                )
            if getattr(stack, "has_bias", False) and not matrix.has_bias:
                raise ArgumentError(f"{name}: the model has a bias for it, but it is missing")


def describe(
    model: Any, stacks: Mapping[str, Any], experts: Sequence[Expert], name: str
) -> dict[str, Block]:
    """Several modules, such as ERNIE's for text and for images, take the experts in turn."""
    expected = sum(len(stack.down_proj) for stack in stacks.values())
    if len(experts) != expected:
        raise ArgumentError(
            f"{name}: expected {expected} experts from config.json, got {len(experts)}"
        )
    blocks = {}
    for path, stack in stacks.items():
        own, experts = experts[: len(stack.down_proj)], experts[len(stack.down_proj) :]
        _check_fit(path, stack, own)
        activation, limit = _activation(path, stack)
        config = getattr(stack, "config", None) or model.config.get_text_config()
        blocks[path] = Block(
            experts=own,
            top_k=_top_k(path, model.get_submodule(path.rpartition(".")[0]), config),
            renormalize=False,
            activation=activation,
            activation_limit=limit,
        )
    return blocks
