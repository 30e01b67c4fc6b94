"""The families of transformers whose whole decode step runs as a chain of mircuda's calls.

They go by the prefix of their classes. All have Llama's block, but for what is noted here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


def _never(config: Any, layer: int) -> None:
    return None


def _everywhere(config: Any, layer: int) -> Any:
    return config.sliding_window


def _by_layer_type(config: Any, layer: int) -> Any:
    return {"full_attention": None, "sliding_attention": config.sliding_window}[
        config.layer_types[layer]
    ]


class Family(NamedTuple):
    window: Callable[[Any, int], int | None]  # as the model's masks have it
    norms_heads: bool = False  # with q_norm and k_norm
    norms_add_one: bool = False
    norms_outputs: bool = False  # of attention and the MLP, before they join the residual
    angles_by_layer_type: bool = False
    angles_once: bool = False  # its cosines and sines are not repeated for the second half
    sinks: bool = False


FAMILIES = {
    "Llama": Family(_never),
    "Mistral": Family(_everywhere),
    "Ministral": Family(_by_layer_type),
    "Mixtral": Family(_everywhere),
    "Qwen2": Family(_by_layer_type),
    "Qwen2Moe": Family(_by_layer_type),
    "Qwen3": Family(_by_layer_type, norms_heads=True),
    "Qwen3Moe": Family(_everywhere, norms_heads=True),
    "Gemma3": Family(
        _by_layer_type,
        norms_heads=True,
        norms_add_one=True,
        norms_outputs=True,
        angles_by_layer_type=True,
    ),
    "GptOss": Family(_by_layer_type, angles_once=True, sinks=True),
}

# After the prompt, these only call model.language_model and lm_head.
WRAPPERS = ("Gemma3ForConditionalGeneration", "Mistral3ForConditionalGeneration")
