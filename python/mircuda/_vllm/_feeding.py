"""Lets a model load a checkpoint, the first time or again, while a Recorder watches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts

from .._checkpoint import Checkpoint
from .._library import UnsupportedError
from .._matrix import Matrix
from .._transformers import _mlx
from .._transformers._download import HUB_KEYWORDS, open_checkpoint
from .._transformers._families import FAMILIES
from ._log import leave_to_vllm
from ._method import PackingMethod
from ._stand_ins import Recorder
from ._weights import Weight, layer_numbers, read_weights

Layers = Mapping[str, Any]


def packing_layers(model: Any) -> Layers:
    """Those that are mircuda's, or may yet be, by their paths."""
    return {
        path: x
        for path, x in model.named_modules()
        if isinstance(vars(x).get("quant_method"), PackingMethod)
    }


def _open(model_config: Any, load_config: Any) -> Checkpoint:
    hub = HUB_KEYWORDS | {"revision": model_config.revision, "cache_dir": load_config.download_dir}
    _, checkpoint = open_checkpoint(model_config.model, hub)
    architecture = model_config.architecture
    if _mlx.wrote(checkpoint) and architecture.removesuffix("ForCausalLM") not in FAMILIES:
        raise UnsupportedError(
            f"{architecture}: mlx-lm may have changed its other tensors, which vLLM would misread"
        )
    return checkpoint


def open_weights(model: Any, model_config: Any, load_config: Any) -> Iterator[tuple[str, Weight]]:
    """A checkpoint that cannot be read is refused at once."""
    if getattr(model, "secondary_weights", None):
        raise UnsupportedError(f"{model_config.model}: its weights are in several checkpoints")
    experts = {
        layer_numbers(x.layer_name): x for x in model.modules() if isinstance(x, RoutedExperts)
    }
    return read_weights(_open(model_config, load_config), experts)


def _note_dequantized(name: str) -> None:
    if ".experts." not in name:  # method_for() has said why
        leave_to_vllm(name, "vLLM needs its values, so it is held in 16 bits")


def record(model: Any, layers: Layers, weights: Iterable[tuple[str, Weight]]) -> Recorder:
    first = next(iter(layers.values())).quant_method
    placeholders = {
        f"{path}.{name}": x
        for path, layer in layers.items()
        for name, x in layer.quant_method.placeholders.items()
    }
    recorder = Recorder(placeholders, first.dtype, first.device, _note_dequantized)

    def offer(name: str, x: Weight) -> tuple[str, Tensor]:
        return name, recorder.stand_in(name, x) if isinstance(x, Matrix) else x

    with recorder:
        model.load_weights(offer(*x) for x in weights)
    return recorder
