"""transformers' `rope_parameters`, from a GGUF file's keys and its tensor of divisors."""

import math
from typing import Any

import torch
from torch import Tensor

from .._library import UnsupportedError
from ._keys import Keys

DIVISORS = "rope_freqs.weight"
_YARN = {
    "attention_factor": ("yarn_attn_factor", float),
    "beta_fast": ("yarn_beta_fast", float),
    "beta_slow": ("yarn_beta_slow", float),
    "truncate": ("yarn_truncate", bool),
}


def _llama3(divisors: Tensor, theta: float, head_size: int) -> dict[str, Any]:
    """The file has only the result of Llama 3's scaling, so this finds the settings again."""
    factor, low, high = float(divisors.max()), 1.0, 4.0
    frequencies = theta ** -(torch.arange(0, head_size, 2, device="cpu").double() / head_size)
    for length in (1 << x for x in (13, *range(4, 21))):
        smooth = ((length * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        expected = 1 / ((1 - smooth) / factor + smooth)
        if expected.shape == divisors.shape and torch.allclose(expected, divisors.double(), 1e-4):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": length,
            }
    raise UnsupportedError(f"{DIVISORS}: expected the divisors of Llama 3's scaling")


def read_rope(keys: Keys, head_size: int, positions: int, theta: float) -> dict[str, Any]:
    """`theta` is the default."""
    keys.expect("rope.dimension_count", head_size)
    keys.expect("rope.scaling.attn_factor", 1)
    keys.expect("rope.scaling.yarn_ext_factor", 1)
    keys.any("rope.scaling.finetuned")  # only informs
    theta = keys.get("rope.freq_base", float, theta)
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0)) or 1
    kind = keys.get("rope.scaling.type", str, "linear")
    original = keys.count("rope.scaling.original_context_length", positions, 1 << 30)
    rope: dict[str, Any] = {"rope_type": "default"}
    if kind == "yarn":
        given = {x: keys.get(f"rope.scaling.{key}", to, None) for x, (key, to) in _YARN.items()}
        rope = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        rope |= {name: x for name, x in given.items() if x is not None}
    elif kind == "linear" and factor != 1:
        rope = {"rope_type": kind, "factor": factor}
    else:
        keys.expect("rope.scaling.type", "yarn", "linear", "none")
    if DIVISORS in keys.checkpoint.tensors:
        divisors = keys.checkpoint.tensor(DIVISORS)
        if rope["rope_type"] != "default" or not len(divisors):
            raise UnsupportedError(f"{DIVISORS}: cannot be combined with {kind} scaling")
        if (divisors != 1).any():
            rope = _llama3(divisors, theta, head_size)
    return rope | {"rope_theta": theta}
