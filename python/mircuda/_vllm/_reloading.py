"""reload_weights. Every layer is packed again where it lies, so captured graphs stay valid."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload

from .. import _gpu
from .._library import Error, UnsupportedError
from . import NAME
from ._feeding import Layers, open_weights, packing_layers, quantizes, record
from ._log import logger
from ._weights import Weight


def hollow_out(gate: Any) -> None:
    """Frees a router that has been packed. vLLM's warm-up still asks for its shape and type."""
    gate.weight.data = gate.weight.new_zeros(()).expand_as(gate.weight)
    gate._skip_layerwise_reload = True


@contextmanager
def _loadable(layers: Layers) -> Iterator[None]:
    """Gives the layers back the parameters that a checkpoint is loaded into."""
    gates = [gate for x in layers.values() if (gate := getattr(x.quant_method, "gate", None))]
    for gate in gates:
        gate.weight.data = gate.weight.new_zeros(gate.weight.shape)
    for layer in layers.values():
        layer._parameters.update(layer.quant_method.placeholders)
    try:
        yield
    finally:
        for gate in gates:
            hollow_out(gate)
        for layer in layers.values():
            for name in layer.quant_method.placeholders:
                delattr(layer, name)


def _reload(model: Any, model_config: Any, weights: Iterable[tuple[str, Weight]]) -> None:
    layers = packing_layers(model)
    device = next(iter(layers.values())).quant_method.device
    start_reload(model)
    with torch.no_grad(), _loadable(layers):
        recorder = record(model, layers, weights)
        for path, layer in layers.items():
            method = layer.quant_method
            method.check_complete(path, recorder)
            try:
                method.repack(layer, method.read(layer, recorder))
            except Error as error:
                raise type(error)(f"{path}: {error}") from None
    with recorder:  # vLLM may have kept stand-ins until now
        finish_reload(model, model_config, device)
    _gpu.open_gpu(device).release_staging()
    logger.info("mircuda has packed %d layers again", len(layers))


def reload_from_files(
    loader: Any, stock: Callable[..., None], config: Any, model_config: Any, model: Any, **more: Any
) -> None:
    if not packing_layers(model):
        return stock(loader, config, model_config, model, **more)
    _reload(model, model_config, open_weights(model, model_config, loader))


def reload_from_tensors(
    stock: Callable[..., None],
    config: Any,
    model: Any,
    weights: Iterable[tuple[str, Tensor]],
    is_checkpoint_format: bool,
    **more: Any,
) -> None:
    if not (layers := packing_layers(model)):
        return stock(config, model, weights, is_checkpoint_format, **more)
    if not quantizes(layers) or not is_checkpoint_format:
        raise UnsupportedError(
            f"weights_iterator: --quantization {NAME} takes only a checkpoint's 16-bit tensors, "
            "to quantize on load; pass weights_path"
        )
    # They are packed after the last has come, and the sender may use its buffers again.
    copies = ((name, x.to("cpu", copy=True)) for name, x in weights)
    _reload(model, more.get("model_config") or config.model_config, copies)
