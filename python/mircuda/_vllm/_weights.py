"""A checkpoint's weights, under the names that an unquantized one would have."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._block import Expert
from .._checkpoint import Checkpoint
from .._library import UnsupportedError
from .._matrix import Matrix

Weight: TypeAlias = Tensor | Matrix

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# What lies beside a matrix, and is vLLM's to load.
_BESIDE = ("bias", "e_score_correction_bias", "q_scale", "k_scale", "v_scale", "kv_scale")


def layer_numbers(path: str) -> tuple[str, ...]:
    """Of a block or of its experts. Checkpoints and vLLM agree in these, if not in the names."""
    return tuple(re.findall(r"\b\d+\b", path.partition(".experts")[0]))


def read_weights(
    checkpoint: Checkpoint, experts: Mapping[tuple[str, ...], Any]
) -> Iterator[tuple[str, Weight]]:
    """`experts` has the model's layers of routed experts, by their layer_numbers()."""
    modules: dict[str, list[str]] = {}
    for name in checkpoint.tensors:
        # bitsandbytes keeps its scales below the weight.
        modules.setdefault(re.sub(r"\.(weight\..*|[^.]*)$", "", name), []).append(name)
    layers, blocks, unstacked = set(checkpoint.layers), set(checkpoint.blocks), set()
    for path, names in modules.items():
        block = next((x for x in _parents(path) if x in blocks), None)
        stored = [checkpoint.tensor(name, meta=True) for name in names] if block else []
        code_rank = max((x.ndim for x in stored if x.dtype not in _FLOATS), default=0)
        # vLLM reads 16-bit stacks itself, but only as transformers names them.
        is_stack = code_rank > 2 or any(
            x.ndim > 2 and name.endswith(".weight") for name, x in zip(names, stored, strict=False)
        )
        if block and (is_stack or ".experts." in f"{path}."):
            layer = experts.get(layer_numbers(block))
            if getattr(layer, "reads_checkpoint", False):
                yield from ((name, checkpoint.tensor(name)) for name in names)
                continue
            if is_stack or (layer is not None and layer.moe_config.has_bias):
                if layer is not None and block not in unstacked:
                    unstacked.add(block)
                    yield from _unstack(block, checkpoint.experts(block), layer)
                continue
        if path in layers or code_rank == 2:
            yield f"{path}.weight", checkpoint.matrix(path)
            names = [name for name in names if name.rpartition(".")[2] in _BESIDE]
        yield from ((name, checkpoint.tensor(name)) for name in names)


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition(".")[0]:
        yield path


def _unstack(block: str, experts: Sequence[Expert], layer: Any) -> Iterator[tuple[str, Matrix]]:
    # vLLM loads experts with biases only as whole stacks, in a way of their model's own.
    if layer.moe_config.has_bias and hasattr(layer.quant_method, "take_experts"):
        layer.quant_method.take_experts(experts)
        return
    if layer.moe_config.has_bias or any(x and x.has_bias for x in experts[0]):
        raise UnsupportedError(f"{block}: vLLM cannot load these experts with their biases")
    names = (getattr(layer, f"ckpt_{x}_proj_name") for x in ("gate", "up", "down"))
    projections = [name for name in names if name]
    for index, expert in enumerate(experts):
        for name, matrix in zip(projections, filter(None, expert), strict=True):
            yield f"{block}.experts.{index}.{name}.weight", matrix
