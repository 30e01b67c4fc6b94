"""Undoes what mlx-lm changes in a model as it converts it, besides stacking the experts."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._checkpoint import Checkpoint
from .._library import ArgumentError, UnsupportedError
from .._matrix import Matrix
from ._names import Names
from ._source import Load, Source, dequantized, stored

# MLX's names, and what each may be to transformers.
_NAMES = (
    (r"^language_model\.model\.", "model.language_model."),
    (r"^language_model\.", ""),
    (r"^vision_tower\.", "model.visual."),
    (r"_conv\.conv\.", "_conv1d."),
    (r"\.gate\.proj\.", ".gate."),
    (r"\.mlp\.e_score", ".mlp.gate.e_score"),
    (r"\.feed_forward\.gate_proj\.", ".feed_forward.w1."),
    (r"\.feed_forward\.down_proj\.", ".feed_forward.w2."),
    (r"\.feed_forward\.up_proj\.", ".feed_forward.w3."),
)
# These models' norms multiply by 1 + weight, and MLX stores that sum.
_SHIFTED_NORMS = re.compile(r"Qwen3(Next|_5|_5Moe)RMSNorm")
_NOT_UNDONE = {
    "falcon_h1": "multiplies its weights by the model's multipliers",
    "step3p5": "adds 1 to its norms",
    "step3p7": "adds 1 to its norms",
}
_FLOAT_MODES = {(4, 32): "mxfp4", (4, 16): "nvfp4", (8, 32): "fp8"}  # by bits and group
SPLIT_HEADS = re.compile(r"(.+)\.(embed_q|unembed_out)\.(weight|scales|biases)")


def wrote(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint is in its format: no other has these names."""
    names = set(checkpoint.tensors)
    return any(
        ".switch_mlp." in x
        or (x.endswith(".scales") and f"{x.removesuffix('scales')}weight" in names)
        for x in names
    )


def spellings(name: str) -> Sequence[str]:
    others = (re.sub(old, new, name) for old, new in _NAMES if re.search(old, name))
    return (name, *others)


def _has_channels_last(names: Names, key: str, source: Source) -> bool:
    module, expected = names.modules[key.rpartition(".")[0]], names.tensors[key]
    convolves = isinstance(module, nn.modules.conv._ConvNd) and expected.ndim > 2
    if not convolves or source.meta.shape[1:] != expected.movedim(1, -1).shape[1:]:
        return False
    if module.transposed:
        raise UnsupportedError(f"{source.name}: mircuda does not undo MLX's order of its axes")
    return True


def dropped(names: Names) -> list[str]:
    """ERNIE's choice bias. MLX routes without it, as zeros do."""
    return [x for x in names.tensors if x.endswith(".moe_statics.e_score_correction_bias")]


def undo(
    checkpoint: Checkpoint, model_type: str, names: Names, loads: Sequence[Load]
) -> list[Load]:
    moved = [_has_channels_last(names, target.key, source) for target, source in loads]
    # Without either sign, another program has quantized the model as transformers stores it.
    if not any(moved) and not any(".switch_mlp." in x for x in checkpoint.tensors):
        return [*loads]
    if change := _NOT_UNDONE.get(model_type):
        raise UnsupportedError(f"{model_type}: mlx-lm {change}, and mircuda does not undo that")
    undone = []
    for (target, source), is_moved in zip(loads, moved, strict=True):
        if is_moved:
            source = source.then(lambda x: x.movedim(-1, 1).contiguous())
        if _SHIFTED_NORMS.fullmatch(type(names.modules[target.key.rpartition(".")[0]]).__name__):
            source = source.then(lambda x: x.float() - 1)
        undone.append((target, source))
    return undone


def _heads(checkpoint: Checkpoint, path: str, inputs: int) -> Source:
    """A matrix for each head."""
    weight = stored(checkpoint, f"{path}.weight")
    if weight.meta.is_floating_point():
        return weight
    codes, scales = (checkpoint.tensor(f"{path}.{x}").flatten(0, 1) for x in ("weight", "scales"))
    bits, group_size = 32 * codes.shape[-1] // inputs, inputs // scales.shape[-1]
    format, offsets = _FLOAT_MODES.get((bits, group_size)), None
    if not format or scales.is_floating_point():
        format, offsets = "mlx", checkpoint.tensor(f"{path}.biases").flatten(0, 1)
    try:
        matrix = Matrix(
            format,
            inputs=inputs,
            outputs=len(codes),
            bits=bits,
            group_size=group_size,
            codes=codes,
            scales=scales,
            offsets=offsets,
        )
    except (ArgumentError, UnsupportedError) as error:
        raise type(error)(f"{path}: {error}") from None
    return dequantized(weight.name, matrix).then(lambda x: x.unflatten(0, weight.meta.shape[:2]))


def joined_heads(checkpoint: Checkpoint, path: str, expected: Tensor) -> Source:
    """Latent attention's kv_b_proj. Its keys' half was quantized along the other axis."""
    outputs, rank = expected.shape
    shape = list(checkpoint.tensor(f"{path}.unembed_out.weight", meta=True).shape)
    if len(shape) != 3 or not 0 < shape[0] * shape[1] < outputs:
        raise ArgumentError(f"{path}.unembed_out.weight: expected a part of each head, got {shape}")
    keys = _heads(checkpoint, f"{path}.embed_q", outputs // shape[0] - shape[1])
    values = _heads(checkpoint, f"{path}.unembed_out", rank)
    if keys.meta.shape[:-1] != (shape[0], rank) or values.meta.shape[2] != rank:
        raise ArgumentError(f"{keys.name}: expected {shape[0]} heads of rank {rank}")

    def join(keys: Tensor, values: Tensor) -> Tensor:
        return torch.cat((keys.mT.float(), values.float()), 1).flatten(0, 1)

    meta = join(keys.meta, values.meta)
    return Source(keys.name, meta, lambda gpu: join(keys.read(gpu), values.read(gpu)))
