"""Lets a model load a checkpoint, the first time or again, while a Recorder watches."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.models.interfaces import supports_multimodal

from .._checkpoint import Checkpoint
from .._library import UnsupportedError
from .._transformers import _mlx
from .._transformers._download import HUB_KEYWORDS, open_checkpoint
from .._transformers._families import FAMILIES
from .._transformers._plain import ROUTER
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


def quantize_language_model(model: Any, layers: Layers, scheme: Any) -> None:
    """Encoders of images or sound, and routers, stay as they are."""
    body = model.get_language_model() if supports_multimodal(model) else model
    inside = set(body.modules())
    for path, layer in layers.items():
        if layer in inside and not ROUTER.search(path):
            layer.quant_method.scheme = scheme


def quantizes(layers: Layers) -> bool:
    return any(x.quant_method.scheme for x in layers.values())


def open_weights(model: Any, model_config: Any, loader: Any) -> Iterable[tuple[str, Weight]]:
    """A checkpoint that cannot be read is refused at once."""
    experts = {
        layer_numbers(x.layer_name): x for x in model.modules() if isinstance(x, RoutedExperts)
    }
    is_plain = not model_config.model_arch_config.quantization_config
    has_biases = any(x.moe_config.has_bias for x in experts.values())
    if is_plain and quantizes(packing_layers(model)) and not has_biases:
        # vLLM's tensors stay in the mapped files, where read_weights() would copy the whole model.
        mapped: Iterable[tuple[str, Tensor]] = loader.get_all_weights(model_config, model)
        return mapped
    if getattr(model, "secondary_weights", None):
        raise UnsupportedError(f"{model_config.model}: its weights are in several checkpoints")
    return read_weights(_open(model_config, loader.load_config), experts)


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
    with recorder:
        model.load_weights((name, recorder.offer(name, x)) for name, x in weights)
    return recorder
